"""A training run's output folder and its run.json, and starting one run from another."""
