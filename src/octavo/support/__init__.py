"""Plumbing that knows nothing of models: files, text formats, limits, timing and the operating system."""
