"""The races of generation, which are parts of `benchmarks.speed`."""
