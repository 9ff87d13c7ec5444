"""Triton kernels for ONNX operators, usable on torch tensors without the validator. Import each from its module."""
