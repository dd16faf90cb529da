# The defaults of method=qlora, written anew by `make docs`. Put your own in a --config-dir.
name: qlora

# The adapter's rank.
rank: 16

# The adapter is scaled by alpha / rank.
alpha: 32.0

# Scale by alpha / √rank instead (rsLoRA).
rslora: false

# Dropout on the adapter's input.
dropout: 0.0

# Layers to adapt: [q_proj,v_proj], [layers.8-15], [-experts]. Unset: nearly all in the blocks.
targets: null

# Modules to train in full beside the adapter, and to store in it: [embed_tokens,lm_head].
modules_to_save: null

# What trains [for images](images.md#what-trains): nothing, the projector, or the vision tower as well. Takes frozen,
# projector or tower.
vision: frozen

# Each routed expert's rank. Unset: method.rank divided by the experts that a token goes through.
expert_rank: null

# Treat a mixture of experts as release 6b36cf5 did: no adapters for the experts, and no 4 bits.
legacy_experts: false

# Quantize the quantization constants too.
double_quant: true
