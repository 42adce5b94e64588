"""The .octavo file. docs/file-format.md describes it."""
