"""The `openvino` provider."""
