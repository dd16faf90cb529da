"""Loading a model, checking it on its device, and caching its answers, log-probabilities and evaluations."""
