"""The commands that both the command line and Python call. The others are whole in `cli`."""
