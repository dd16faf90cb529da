# The defaults of method=dora, written anew by `make docs`. Put your own in a --config-dir.
name: dora

# The adapter's rank.
rank: 16

# The adapter is scaled by alpha / rank.
alpha: 32.0

# Scale by alpha / √rank instead (rsLoRA).
rslora: false

# Dropout on the adapter's input.
dropout: 0.0

# Layers to adapt, by the end of their names: [q_proj,v_proj]. Unset: all linear layers of the blocks.
targets: null

# Modules to train in full beside the adapter, and to store in it: [embed_tokens,lm_head].
modules_to_save: null
