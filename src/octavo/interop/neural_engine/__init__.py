"""Intel's Neural Engine format (conf.yaml and model.bin), in and out."""
