"""Reads a base model's weights one tensor at a time, for training, exports and checks."""
