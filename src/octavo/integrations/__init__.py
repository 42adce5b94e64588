"""Adapters for other libraries: `langchain`, `llama_index` and `sentence_transformers`."""
