# The defaults of engine=single, written by `make docs`. See docs/config.md.
name: single
