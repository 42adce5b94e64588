"""Reads Hugging Face and sentence-transformers models: weights, tokenizer, task and pooling."""
