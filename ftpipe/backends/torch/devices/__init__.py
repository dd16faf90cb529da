"""The torch half of each device type."""
