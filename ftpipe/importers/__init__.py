"""Turning Axolotl, LLaMA-Factory and TRL configs into recipes. Only `ftpipe import` uses this package."""
