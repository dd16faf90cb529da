# The defaults of method=full, written by `make docs`. See docs/config.md.
name: full
