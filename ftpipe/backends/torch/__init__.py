"""The PyTorch backend, for CPUs, GPUs and HPUs."""
