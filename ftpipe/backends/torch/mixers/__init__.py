"""Sequence packing for token mixers other than standard attention: linear attention, state spaces, convolutions."""
