"""Encoding rows as token ids with a loss mask, and storing them in shards."""
