"""Writes a graph in other forms. Only the modules that need a target's library import it."""
