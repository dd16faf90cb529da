"""A description of each device type, and how to find one without importing torch."""
