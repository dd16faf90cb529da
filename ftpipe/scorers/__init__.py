"""Scorers of a model's answers, for evaluation and as GRPO's rewards."""
