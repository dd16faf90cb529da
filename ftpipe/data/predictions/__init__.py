"""The files of `ftpipe predict`: reading prompts in order, and giving the rows back with further columns."""
