"""Post-training quantization: fills a float graph's cast slots. Calibration is handed a function to run graphs."""
