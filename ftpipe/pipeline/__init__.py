"""Cache keys, the cache, locks, settings and errors. This package knows nothing of models."""
