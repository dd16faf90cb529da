"""The training loop, micro-batch planning and checkpoints. None of it depends on torch or MLX."""
