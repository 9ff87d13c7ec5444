"""A graph interpreter over torch tensors: under Triton kernels, it is the `triton` provider."""
