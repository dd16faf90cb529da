"""Turning a file's rows into conversations, preference pairs and documents."""
