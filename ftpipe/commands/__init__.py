"""The commands that both the command line and the Python API call. Command-line-only commands are in `cli`."""
