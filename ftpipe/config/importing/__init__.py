"""Translating other trainers' configs into recipes. A config is only ever read as data."""
