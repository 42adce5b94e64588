"""Distillation from a float model, which pruning and `tune` share: its data, loss, loop, progress and checkpoint."""
