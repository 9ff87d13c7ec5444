"""What ONNX's conformance cases leave out (older opsets, empty inputs, narrow types), against ONNX Runtime."""

import ml_dtypes
import numpy as np
import pytest
from ops.semantics.nodes import assert_like_ort, f32, i64, make_node, on_table, pick

from graphs import normal
from onnxval.ops import Unsupported

X = normal(2, 3, 4)
C = [normal(3, seed=1), normal(3, seed=2), normal(3, seed=3), normal(3, seed=4) ** 2]
WHOLE = (X * 9).astype(np.int32)
EMPTY = normal(2, 0, 4)
SPECIAL = f32(0, -0.0, 1, -1, 0.5, 2.5, -1.5, 90, -90, np.inf, -np.inf, np.nan)
MICROSOFT = {"domain": "com.microsoft", "opset": 1}
REDUCTIONS = ["Sum", "Mean", "Prod", "Max", "Min", "L1", "L2", "SumSquare", "LogSum", "LogSumExp"]

CASES = [
    *[(op, [X], {"opset": opset}) for op in ("Softmax", "LogSoftmax", "Hardmax") for opset in (7, 11, 13)],
    *[(op, [X], {"opset": 11, "axis": axis}) for op in ("Softmax", "LogSoftmax", "Hardmax") for axis in (0, -2)],
    *[(f"Reduce{op}", [abs(X)], {"opset": 11, "axes": [-1, 0], "keepdims": 0}) for op in REDUCTIONS],
    *[(f"Reduce{op}", [abs(X), i64()], {"noop_with_empty_axes": 1}) for op in REDUCTIONS],
    *[(f"Reduce{op}", [np.array(2, np.float32)], {}) for op in REDUCTIONS],
    *[(f"Reduce{op}", [WHOLE, i64(1)], {}) for op in REDUCTIONS[:8]],
    *[(f"Reduce{op}", [EMPTY, i64(1)], {}) for op in REDUCTIONS if op != "Mean"],
    *[(op, [SPECIAL], {}) for op in ("Round", "Ceil", "Sqrt", "Log", "Reciprocal", "Sign", "Softplus", "Erf", "Tanh")],
    *[(op, [SPECIAL, SPECIAL[:, None]], {}) for op in ("Max", "Min", "Div", "Less", "Equal")],
    *[(op, [X], MICROSOFT) for op in ("Gelu", "FastGelu", "QuickGelu")],
    *[(op, [X, normal(4)], MICROSOFT) for op in ("BiasGelu", "FastGelu")],
    ("Pow", [SPECIAL, f32(2)], {}),
    ("Pow", [X, i64(3)], {}),
    ("Pow", [WHOLE, f32(2)], {}),
    ("Div", [WHOLE, np.array([3, -3, -1, 7], np.int32)], {}),
    ("Mod", [WHOLE, np.array([3, -3, -1, 7], np.int32)], {}),
    ("Add", [np.array([2**32 - 1], np.uint32)] * 2, {}),
    ("Clip", [SPECIAL, np.array(0, np.float32)], {}),
    ("Clip", [X], {"opset": 7, "min": -0.5}),
    ("Clip", [X, None, np.array(0.2, np.float32)], {"opset": 11}),
    ("Clip", [i64(2**60 + 1, -5), np.array(0), np.array(2**60 + 3)], {}),
    ("Dropout", [X], {"opset": 10, "ratio": 0.3, "outputs": 2}),
    ("Dropout", [X], {"opset": 12, "outputs": 2}),
    ("Squeeze", [X[:1, :, None]], {"opset": 11, "axes": [-2]}),
    ("Squeeze", [X[:1, :, None]], {"opset": 13}),
    ("Unsqueeze", [X], {"opset": 11, "axes": [-1, 1]}),
    ("Split", [X], {"opset": 11, "axis": -1, "split": [1, 3], "outputs": 2}),
    ("Split", [X], {"opset": 13, "axis": 1, "outputs": 3}),
    ("Slice", [X], {"opset": 9, "starts": [1, -3], "ends": [2**62, -1], "axes": [0, 2]}),
    ("Pad", [X], {"opset": 7, "pads": [0, 1, -1, 0, 2, 1], "value": 1.5}),
    ("Pad", [X, i64(0, 1, -1, 0, -1, 2)], {"mode": "edge"}),
    ("Pad", [X, i64(0, 2, -1, 0, 1, 2)], {"mode": "reflect"}),
    ("Pad", [X, i64(3, 1), None, i64(-1)], {"mode": "wrap", "opset": 19}),
    ("Pad", [i64(1), i64(1, 1), np.array(2**62 + 1)], {}),
    ("Pad", [X > 0, i64(0, 0, 1, 0, 0, 1), np.array(True)], {}),
    ("Reshape", [EMPTY, i64(-1, 2, 2)], {}),
    ("Reshape", [EMPTY, i64(0, 0, 7)], {}),
    ("Reshape", [f32(1), i64()], {}),
    ("Flatten", [EMPTY], {"axis": -1}),
    ("Expand", [X[:, :1], i64(5, 1, 0, 1)], {}),
    ("Concat", [EMPTY, X], {"axis": -2}),
    ("Transpose", [WHOLE.astype(np.uint32)], {}),
    ("Gather", [WHOLE.astype(np.uint16), np.array(-1)], {"axis": 1}),
    ("Gather", [EMPTY, i64()], {"axis": 1}),
    ("GatherND", [X, i64(-1, 0, 2, 1).reshape(2, 2, 1)], {"batch_dims": 1}),
    ("ScatterND", [X, i64(1, 0, 1).reshape(3, 1), normal(3, 3, 4, seed=1)], {"reduction": "add"}),
    ("ScatterND", [X, i64().reshape(0, 1), normal(0, 3, 4)], {}),
    ("ScatterElements", [X, i64(1, 1, -3).reshape(1, 1, 3), normal(1, 1, 3, seed=1)], {"axis": 2}),
    ("TopK", [X.round()], {"opset": 9, "k": 3, "outputs": 2}),
    ("TopK", [X.round(), i64(2)], {"largest": 0, "axis": 1, "outputs": 2}),
    ("ArgMax", [X.round()], {"opset": 11, "axis": -1}),
    ("CumSum", [WHOLE, np.array(1)], {"exclusive": 1, "reverse": 1}),
    ("NonZero", [EMPTY], {}),
    ("Range", [np.array(9), np.array(-2), np.array(-4)], {}),
    ("OneHot", [i64(0, -1, 5), i64(3), f32(2, 7)], {"axis": 0}),
    ("Cast", [f32(-1.9, 2.9, 0)], {"to": 6}),
    ("Cast", [f32(-1.9, 0, np.nan)], {"to": 9}),
    ("Gemm", [X[0], X[1], normal(3)], {"opset": 7, "transB": 1, "alpha": 0.3, "beta": 2.0}),
    ("MatMul", [WHOLE, WHOLE[0, 0]], {}),
    ("MatMul", [normal(2, 0), normal(0, 3)], {}),
    ("Einsum", [X, X], {"equation": "...iJ, ...kJ"}),
    ("Conv", [normal(0, 2, 5, 5), normal(3, 2, 3, 3)], {}),
    ("ConvTranspose", [normal(1, 2, 5, 5), normal(2, 3, 2, 2)], {"opset": 7, "strides": [2, 2]}),
    ("BatchNormalization", [X, *C], {"opset": 9, "momentum": 0.5}),
    ("BatchNormalization", [X[:, :, 0], *C], {"opset": 15}),
    ("BatchNormalization", [X, *[abs(normal(3, 4, seed=seed)) for seed in range(4)]], {"opset": 7, "spatial": 0}),
    ("InstanceNormalization", [X * 1e-3, *C[:2]], {}),
    ("LayerNormalization", [X, normal(3, 4)], {"axis": 1, "outputs": 3}),
    ("GroupNormalization", [normal(2, 6, 5), normal(6), normal(6)], {"opset": 21, "num_groups": 3}),
    ("LpNormalization", [X * (X[:, :, :1] > 0)], {"p": 1}),
    ("LRN", [normal(1, 6, 2, 2) * 9], {"size": 3, "alpha": 0.1}),
    ("GlobalLpPool", [X], {"p": 3}),
]


@pytest.mark.parametrize(("op_type", "inputs", "keywords"), CASES, ids=[case[0] for case in CASES])
def test_like_ort(device, op_type, inputs, keywords):
    assert_like_ort(device, op_type, *inputs, **keywords)


def test_clip_without_a_bound_stops_at_the_largest_float16(device):
    inputs = [np.array([np.inf, -1], np.float16), np.array(0, np.float16)]
    assert on_table(make_node("Clip", inputs), inputs, device)[0].tolist() == [65504, 0]


def test_log_softmax_keeps_values_near_zero(device):
    x = f32([0, -30, -30], [1, np.inf, 2], [-np.inf] * 3, [np.nan, 0, 1], [3, -np.inf, 3])
    (y,) = on_table(make_node("LogSoftmax", [x]), [x], device)
    expected = [[-2 * np.exp(-30), -30, -30], *[[np.nan] * 3] * 3, [-np.log(2), -np.inf, -np.log(2)]]
    np.testing.assert_allclose(y, expected, rtol=1e-6)


def test_slice(device):
    rng = np.random.default_rng(0)
    for _ in range(150):
        start, end = (pick(rng, -(2**63), 2**62, *rng.integers(-9, 9, 6)) for _ in range(2))
        step = pick(rng, 1, 2, -1, -3, 2**40)
        assert_like_ort(device, "Slice", normal(2, pick(rng, 0, 1, 6, 7)), i64(start), i64(end), i64(-1), i64(step))


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_half_precision_is_rounded_once(device, dtype):
    inputs = [normal(8, 300).astype(dtype), normal(300, 8, seed=1).astype(dtype), normal(8).astype(dtype)]
    node = make_node("Gemm", inputs, alpha=0.3)
    (in_float32,) = on_table(node, [x.astype(np.float32) for x in inputs], device)
    (result,) = on_table(node, inputs, device)
    assert result.tobytes() == in_float32.astype(dtype).tobytes()


@pytest.mark.parametrize(
    ("op_type", "inputs", "keywords"),
    [
        ("Relu", [X], {"leak": 0.1}),
        ("Add", [X, X], {"opset": 6, "broadcast": 1}),
        ("MaxPool", [X], {"kernel_shape": [2], "rounding": 1}),
        ("Conv", [X, X], {"auto_pad": "SAME"}),
        ("Gelu", [X], {"opset": 19}),
        ("Resize", [X, None, f32(1, 1, 2)], {"mode": "area"}),
        ("BatchNormalization", [X, *C], {"opset": 9, "outputs": 5}),
        ("Add", [np.array([1], np.uint64)] * 2, {}),
        ("Equal", [np.array(["a"], object)] * 2, {}),
        ("Gemm", [X, normal(4, 2)], {"opset": 29}),
        ("Gemm", [normal(4), normal(4, 2)], {"opset": 29}),
        ("MeanVarianceNormalization", [X], {"opset": 29, "axes": [1], "epsilon": 0.1}),
        ("ScatterND", [X, i64(0)[None], X[:1]], {"opset": 29, "reduction": "mean"}),
    ],
)
def test_what_is_not_covered_is_refused(device, op_type, inputs, keywords):
    with pytest.raises(Unsupported):
        on_table(make_node(op_type, inputs, **keywords), inputs, device)


@pytest.mark.parametrize(
    ("op_type", "inputs", "message"),
    [
        ("Gather", [X, i64(2)], "index 2 is out of range"),
        ("ScatterND", [X, i64(-3)[None], X[:1]], "index -3 is out of range"),
        ("RoiAlign", [X[None], f32(0, 0, 1, 1)[None], i64(1)], "batch index"),
        ("Div", [i64(1), i64(0)], "division by zero"),
    ],
)
def test_bad_values_raise_before_reaching_the_device(device, op_type, inputs, message):
    with pytest.raises((IndexError, ValueError), match=message):
        on_table(make_node(op_type, inputs), inputs, device)
