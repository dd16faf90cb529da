"""Reading a base model and a checkpoint, and merging them one tensor at a time."""
