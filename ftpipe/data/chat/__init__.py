"""Rendering chat templates, and finding the assistant's turns in them."""
