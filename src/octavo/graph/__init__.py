"""The graph with casts, which is the one meaning of a model. It needs only NumPy."""

from octavo.graph import ops as ops  # declares the operators, which every node looks up
