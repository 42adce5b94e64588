"""Runs a model over data files: in order, in constant memory, and resuming after a kill."""
