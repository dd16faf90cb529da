"""Generating with torch: in our own cache where that agrees with the plain model, and else through transformers."""
