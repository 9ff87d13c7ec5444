"""Single nodes, run on the table and on ONNX Runtime."""

import numpy as np
import onnx_ir as ir

from onnxval.interpreter.replay import replay
from onnxval.numerics.convert import to_numpy, to_torch
from onnxval.ops import evaluate


def make_node(op_type, inputs, opset=18, outputs=1, domain="", **attributes):
    values = [None if given is None else ir.Value(name=f"in{index}") for index, given in enumerate(inputs)]
    results = [ir.Value(name=f"out{index}") for index in range(outputs)]
    return ir.node(op_type, values, attributes, domain=domain, outputs=results, name="node", version=opset)


def widened(inputs):
    return [x.astype(np.float64) if x is not None and x.dtype.kind == "f" else x for x in inputs]


def on_table(node, inputs, device):
    copies = [None if x is None else x.copy() for x in inputs]
    results = to_numpy(evaluate(node, to_torch(copies, device), device=device))
    for copy, original in zip(copies, inputs, strict=True):
        assert copy is None or copy.tobytes() == original.tobytes(), "an input was written to"
    return results


def assert_like_ort(device, op_type, *inputs, tolerance=2e-6, **keywords):
    """In the inputs' own types and in float64. The tolerance is relative to the largest finite result."""
    node = make_node(op_type, inputs, **keywords)
    label = f"{op_type} {keywords} on {[None if x is None else x.shape for x in inputs]}"
    own, wide = on_table(node, inputs, device), on_table(node, widened(inputs), device)
    for expected, narrow, precise in zip(replay(node, inputs), own, wide, strict=True):
        assert (narrow.dtype, narrow.shape, precise.shape) == (expected.dtype, expected.shape, expected.shape), label
        for actual in (narrow, precise):
            if expected.dtype.kind == "f":
                scale = np.abs(expected[np.isfinite(expected)]).max(initial=0)
                np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance * scale, err_msg=label)
            else:
                np.testing.assert_array_equal(actual, expected, err_msg=label)


def i64(*values):
    return np.array(values, np.int64)


def f32(*values):
    return np.array(values, np.float32)


def pick(rng, *options):
    return options[rng.integers(len(options))]
