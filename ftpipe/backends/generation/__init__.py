"""The parts of generation that torch and MLX share: scheduling, sampling and constrained decoding."""
