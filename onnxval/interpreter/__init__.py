"""A graph interpreter over torch tensors: in float64 the oracle, under Triton kernels the `triton` provider."""
