"""The five stages of a run. Start at `runner.py`, which runs them in order."""
