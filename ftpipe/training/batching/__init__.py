"""Cutting a step into micro-batches. However it is cut, the gradient is the same."""
