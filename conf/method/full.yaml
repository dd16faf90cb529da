# The defaults of method=full, written anew by `make docs`. Put your own in a --config-dir.
name: full

# Which [vision parts](images.md#what-trains) train. frozen trains none, projector the projector, and tower the vision
# tower as well. Takes frozen, projector or tower.
vision: frozen
