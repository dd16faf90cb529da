"""The torch and MLX backends, which load a model and run its forward pass, backward pass and optimizer step."""
