# The defaults of engine=single, written anew by `make docs`. Put your own in a --config-dir.
name: single
