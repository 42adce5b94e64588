"""Measures and describes compiled models."""
