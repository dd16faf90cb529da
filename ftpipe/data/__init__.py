"""Reading data files, and turning their rows into token ids with a loss mask."""
