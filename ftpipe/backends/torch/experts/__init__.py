"""Mixtures of experts: their adapters, their 4-bit weights, and the routers' load-balancing loss."""
