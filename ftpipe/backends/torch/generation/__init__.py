"""Generation with torch: by continuous batching if the model allows it, or else by transformers' `generate`."""
