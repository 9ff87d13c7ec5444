"""Explaining by experiment: a cause is named after a run with that one thing changed."""
