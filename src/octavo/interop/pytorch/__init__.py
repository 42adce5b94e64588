"""PyTorch programs: `importer` captures and translates them, and `fx` writes a graph back as one."""
