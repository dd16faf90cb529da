# The defaults of method=osft, written anew by `make docs`. Put your own in a --config-dir.
name: osft

# The layers to adapt, such as [q_proj,v_proj], [layers.8-15] or [-experts]. Unset: nearly all linear layers of the
# blocks.
targets: null

# The share of each weight matrix's singular vectors that OSFT trains, starting from the smallest singular value.
unfreeze_rank_ratio: 0.25
