"""The generator, as far as it is the same on every backend: scheduling, sampling and choosing among labels."""
