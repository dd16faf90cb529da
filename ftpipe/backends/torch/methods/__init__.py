"""The torch half of each method."""
