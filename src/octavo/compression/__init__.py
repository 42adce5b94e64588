"""Searches for a smaller or faster model within an accuracy budget: `tune` and `prune`."""
