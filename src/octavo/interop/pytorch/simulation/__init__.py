"""A graph with casts as a PyTorch module that can be trained, and then made a graph again."""
