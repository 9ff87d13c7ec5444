"""Comparing providers on a model, from the samples to the verdict."""
