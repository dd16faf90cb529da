# The defaults of objective=sft, written by `make docs`. See docs/config.md.
name: sft
