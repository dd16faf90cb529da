"""The `gguf` format: one file for llama.cpp and Ollama."""
