"""The `ollama` format: a Modelfile, with which Ollama prompts the GGUF file as training did."""
