# The defaults of method=full, written anew by `make docs`. Put your own in a --config-dir.
name: full

# What trains [for images](images.md#what-trains): nothing, the projector, or the vision tower as well. Takes frozen,
# projector or tower.
vision: frozen
