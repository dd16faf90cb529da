"""What training minimizes. Nothing here imports a tensor library."""
