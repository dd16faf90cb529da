"""Merging a base model and a checkpoint, one tensor at a time."""
