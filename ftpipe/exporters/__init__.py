"""The export formats (adapter, merged, GGUF, Ollama), their checks, and the servers that load them."""
