"""A loaded model, and its cached losses, log-probabilities and generations."""
