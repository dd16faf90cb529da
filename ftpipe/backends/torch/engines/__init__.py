"""The engines, which reduce gradients, step the optimizer and save checkpoints: single process, DDP, FSDP and ZeRO."""
