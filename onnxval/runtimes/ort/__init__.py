"""ONNX Runtime's execution providers."""
