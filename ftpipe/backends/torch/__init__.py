"""The PyTorch backend, for CPUs, GPUs and Gaudi HPUs."""
