"""The operator sets that the functions are written in."""

from onnxscript import opset18 as op
from onnxscript.values import Opset

from onnxval_models.graph import IR_VERSION

__all__ = ["DOMAIN", "IR_VERSION", "OPSET", "onnxval", "op"]

DOMAIN = "onnxval"
# ONNX Runtime's CUDA provider has kernels for this opset; from 19 on, some operators fall back to the CPU.
OPSET = op.version

onnxval = Opset(DOMAIN, 1)
