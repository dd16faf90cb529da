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

# The layers to adapt, such as [q_proj,v_proj], [layers.8-15] or [-experts]. Unset: the linear layers of the blocks,
# without routers.
targets: null

# Modules to train in full and store with the adapter, such as [embed_tokens,lm_head].
modules_to_save: null

# Which [vision parts](images.md#what-trains) train. frozen trains none, projector the projector, and tower the vision
# tower as well. Takes frozen, projector or tower.
vision: frozen

# The adapter's rank on each routed expert. Unset: method.rank divided by the number of experts active per token. full
# is method.rank, and suits a model without experts too. Takes a whole number or full.
expert_rank: null

# Which tokens' embedding rows train beside the adapter. auto takes the added ones, and those of the chat template that
# are new to their role or look untrained. Takes auto or added.
token_rows: auto

# Treat a mixture of experts as release 6b36cf5 did: no adapters for the experts, and no 4 bits.
legacy_experts: false

# Leave a Gated DeltaNet's out_proj out of the default targets, as the stored runs of 0.1.0 do.
legacy_targets: false

# Also quantize the 4-bit weights' scales (double quantization).
double_quant: true
