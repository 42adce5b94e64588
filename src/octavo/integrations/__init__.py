"""Adapters for other libraries: `octavo.integrations.langchain` and `octavo.integrations.llama_index`."""
