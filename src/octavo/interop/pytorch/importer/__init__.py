"""Captures a PyTorch module with torch.export and translates it. There is no code for any one architecture."""
