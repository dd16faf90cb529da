# The defaults of method=full, written anew by `make docs`. Put your own in a --config-dir.
name: full
