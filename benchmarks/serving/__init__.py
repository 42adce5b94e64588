"""The HTTP server against sentence-transformers behind the same framework."""
