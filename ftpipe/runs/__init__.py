"""The run folder and its record, and how runs build on each other."""
