"""What `inspect`, `bench` and `eval` report about a compiled model."""
