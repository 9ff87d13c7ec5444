"""Which tensors of two graphs are the same, and how far apart two runs have them."""
