"""The `ollama` format: a Modelfile that makes Ollama format prompts exactly as training did."""
