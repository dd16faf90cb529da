"""Images in the torch backend: their features, and their places among a micro-batch's tokens."""
