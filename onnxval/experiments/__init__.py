"""Experiments: a side is run again with one thing changed. They add knowledge, and take none away."""
