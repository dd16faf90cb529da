# The defaults of device=cuda, written anew by `make docs`. Put your own in a --config-dir.
kind: cuda

# The precision to compute in. auto picks bf16 if the hardware has it. On a T4 or V100 it picks fp16, unless the model's
# family overflows in fp16. Otherwise it picks fp32. Takes auto, fp32, bf16 or fp16.
precision: auto

# Keep the trainable weights and the optimizer's state in fp32. If false, they are in bf16, which halves their memory.
master_weights: true

# The most tokens in one micro-batch. Unset: as many as fit in the free memory.
max_tokens: null

# Recompute activations in the backward pass to save memory. auto does so in just enough blocks for the longest row to
# fit. Takes true or false or auto.
gradient_checkpointing: auto

# Checkpoint every block, and keep the blocks' inputs in main memory. auto does so if the longest row would not fit
# otherwise. Takes true or false or auto.
offload_activations: auto

# Use packing, prefix sharing, the chunked loss and fused layers.
fast_paths: true

# Pad rows to a few fixed lengths instead of packing them. An HPU always does this.
static_shapes: false

# Use torch.compile. With static shapes it compiles whole blocks, and otherwise only the fast paths' element-wise
# operations.
compile: false

# The number of CPU threads. Unset: the tensor library's default.
threads: null

# Which GPUs or HPUs to use, by index: [0,1]. Unset: the first visible one, or all under an engine.
cards: null

# Let fp32 matrix products on a CUDA GPU round to TF32.
tf32: false
