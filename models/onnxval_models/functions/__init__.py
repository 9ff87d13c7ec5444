"""The operators that ONNX lacks, each an onnxscript function in the `onnxval` domain.

    inputs = {"images": images, "matrices": matrices}
    model = call_model("WarpPerspective", inputs, size=(64, 48), interpolation="cubic", border="reflect101")

ONNX Runtime inlines the function; the triton provider runs the call as one kernel.
"""

from onnxval_models.functions.calls import SIGNATURES, attach_functions, call_model, call_nodes
from onnxval_models.functions.opsets import DOMAIN, IR_VERSION, OPSET
from onnxval_models.functions.warp_perspective import BORDERS, INTERPOLATIONS

__all__ = [
    "BORDERS",
    "DOMAIN",
    "INTERPOLATIONS",
    "IR_VERSION",
    "OPSET",
    "SIGNATURES",
    "attach_functions",
    "call_model",
    "call_nodes",
]
