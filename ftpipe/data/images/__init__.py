"""Images: reading and decoding them, and the tokens that stand for them."""
