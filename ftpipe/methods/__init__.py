"""Which parameters train, and what each method needs and allows. Nothing here imports a tensor library."""
