# The defaults of objective=sft, written anew by `make docs`. Put your own in a --config-dir.
name: sft
