"""The graph with casts, which is the one meaning of a model. It needs only NumPy."""
