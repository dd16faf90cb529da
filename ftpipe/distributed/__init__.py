"""Training on several ranks: launching the workers, and calling the backend on them."""
