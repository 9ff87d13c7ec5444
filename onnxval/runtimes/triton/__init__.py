"""The `triton` provider."""
