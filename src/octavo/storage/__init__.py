"""The .octavo file. docs/reference/file-format.md describes it."""
