"""Rendering chat templates, finding the assistant's turns in the text, and parsing a model's replies."""
