"""Reading data files, and turning their rows into labelled tokens."""
