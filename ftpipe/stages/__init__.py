"""The five stages: prepare, bound, tokenize, train and export. Start at `runner.py`, which lists and runs them."""
