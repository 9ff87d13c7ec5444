"""Cutting a divergence out of its model, and shrinking it to a reproducer."""
