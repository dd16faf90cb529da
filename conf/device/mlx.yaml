# The defaults of device=mlx, written anew by `make docs`. Put your own in a --config-dir.
kind: mlx

# The arithmetic's precision. auto is bf16 where the hardware has it, fp16 on a T4 or V100 unless the model's family
# overflows in it, and else fp32. Takes auto, fp32, bf16 or fp16.
precision: auto

# Keep trainable weights and optimizer state in fp32. Without, they are bf16, which halves their memory.
master_weights: true

# Tokens in one micro-batch. Unset: what fits the free memory.
max_tokens: null

# Recompute activations to save memory. auto does so in as many blocks as the longest row needs. Takes true or false or
# auto.
gradient_checkpointing: auto

# Packing, prefix sharing, chunked loss and fused layers.
fast_paths: true

# CPU threads. Unset: the library's choice.
threads: null
