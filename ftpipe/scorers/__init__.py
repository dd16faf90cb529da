"""Ways to compare a model's answer with the data's."""
