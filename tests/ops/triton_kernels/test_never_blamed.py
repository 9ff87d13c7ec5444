"""The oracle must clear every dense kernel, on awkward values too: a user would read anything else as a fault."""

import numpy as np
import onnx_ir as ir
import pytest

from graphs import normal
from on_ort import with_specials
from onnxval.numerics.convert import to_torch
from onnxval.ops import triton_operators
from onnxval.ops.oracle import Estimate, check, estimate

TRITON = triton_operators(all_kernels=True)
DENSE = {op.op_type for op in TRITON if not op.triton.always}
X = normal(2, 8, 5, 6)
VALUES = {
    "ordinary": X,
    "special": with_specials(X),
    "large mean": X + 1000,
    "tiny": X * 1e-22,
    "huge": X * 1e18,
    "all sizes": X * np.exp(normal(*X.shape, seed=1) * 10),
    "float16": (X * 4).astype(np.float16),
}
OTHER = normal(8, 1, 6, seed=2)
PAIRS = "Add Sub Mul Div Pow PRelu Equal Less Greater LessOrEqual GreaterOrEqual Sum Mean Max Min"
# The inputs after the first, and the attributes, of the operators that need any.
ARGUMENTS = {
    **{op_type: ([OTHER], {}) for op_type in PAIRS.split()},
    **{op_type: ([np.array([1, 3])], {}) for op_type in DENSE if op_type.startswith("Reduce")},
    "Clip": ([np.array(-1, np.float32)], {}),
    "Conv": ([normal(8, 8, 2, 2)], {"pads": [1, 1, 0, 0]}),
    "ConvTranspose": ([normal(8, 1, 2, 2)], {"strides": [2, 1], "group": 8}),
    "MatMul": ([normal(6, 3)], {}),
    "MaxPool": ([], {"kernel_shape": [2, 2]}),
    "AveragePool": ([], {"kernel_shape": [2, 2], "pads": [1, 1, 1, 1]}),
    "LayerNormalization": ([normal(6), normal(6, seed=1)], {}),
    "BatchNormalization": ([np.abs(normal(8, seed=seed)) for seed in range(4)], {}),
}


@pytest.mark.parametrize("op_type", sorted(DENSE - {"Where", "Gemm"}))
def test_the_oracle_clears_the_kernel(device, op_type):
    others, attributes = ARGUMENTS.get(op_type, ([], {}))
    operands = [ir.Value(name=f"x{index}") for index in range(1 + len(others))]
    node = ir.node(op_type, operands, attributes, outputs=[ir.Value(name="y")], version=24)
    blamed = {}
    for label, x in VALUES.items():
        inputs = to_torch(
            [x, *(other.astype(x.dtype) if other.dtype.kind == "f" else other for other in others)], device
        )
        known = [Estimate.exactly(value, device) for value in inputs]
        error = check(node, known, estimate(node, known), TRITON.evaluate(node, inputs), "triton")
        if error.outside:
            blamed[label] = error
    assert not blamed
