# The defaults of method=osft, written anew by `make docs`. Put your own in a --config-dir.
name: osft

# The layers to adapt, such as [q_proj,v_proj], [layers.8-15] or [-experts]. Unset: the linear layers of the blocks,
# without routers.
targets: null

# Leave a Gated DeltaNet's out_proj out of the default targets, as the stored runs of 0.1.0 do.
legacy_targets: false

# The share of each weight matrix's singular vectors that OSFT trains, starting from the smallest singular value.
unfreeze_rank_ratio: 0.25
