"""Reading a base model's stored tensors one at a time, as its parameters, for training and for export alike."""
