# The defaults of device=auto, written anew by `make docs`. Put your own in a --config-dir.
kind: auto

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

# Checkpoint every block, and keep their inputs in main memory. auto does so when the longest row needs it. Takes true
# or false or auto.
offload_activations: auto

# Packing, prefix sharing, chunked loss and fused layers.
fast_paths: true

# Pad rows to a few fixed lengths instead of packing them. Always so on an HPU.
static_shapes: false

# Use torch.compile: on whole blocks with static shapes, else on the fast paths' element-wise work.
compile: false

# CPU threads. Unset: the library's choice.
threads: null

# Which GPUs or HPUs to use, by index: [0,1]. Unset: the first visible one, or all under an engine.
cards: null

# Let fp32 matrix products on a CUDA GPU round to TF32.
tf32: false
