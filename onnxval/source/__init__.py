"""A PyTorch module as the reference for the ONNX file that was exported from it.

The module is held against the graph as ONNX defines it, and never against a provider. Each provider is audited on its
own, so neither a runtime's fault nor the export's can be put on the other.
"""
