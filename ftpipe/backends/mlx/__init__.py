"""The MLX backend, for Apple silicon. It does not import torch."""
