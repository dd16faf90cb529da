"""Base models: their files, layers, sizes and image processors, and loading them through transformers."""
