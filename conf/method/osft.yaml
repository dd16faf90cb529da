# The defaults of method=osft, written anew by `make docs`. Put your own in a --config-dir.
name: osft

# Layers to adapt: [q_proj,v_proj], [layers.8-15], [-experts]. Unset: nearly all in the blocks.
targets: null

# The share of each weight's singular directions that trains, from the smallest up.
unfreeze_rank_ratio: 0.25
