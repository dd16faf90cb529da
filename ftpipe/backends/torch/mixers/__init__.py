"""Packing for layers that mix tokens without our attention: linear attention, state spaces, convolutions."""
