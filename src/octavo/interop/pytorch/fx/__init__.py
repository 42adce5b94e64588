"""The one graph-to-FX emitter, which `compiler_graph`, `inspect --graph` and the ExecuTorch export share."""
