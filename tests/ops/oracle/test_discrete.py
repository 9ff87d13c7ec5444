"""Discrete results are judged by validity, not by equality."""

import numpy as np
import pytest
from ops.oracle.families import IMAGE, ROWS, WEIGHTS, floats
from ops.oracle.judging import Case

from graphs import normal
from onnxval.load.model import load_model
from onnxval.ops import is_random
from onnxval.ops.oracle import OTHER_SIDE, undefined


@pytest.mark.parametrize(
    ("is_sorted", "indices", "right"),
    [
        (1, [4, 1, 2], True),
        (1, [4, 3, 1], True),
        (1, [1, 4, 2], False),
        (0, [1, 4, 3], True),
        (0, [1, 2, 3], False),
        (1, [4, 1, 1], False),
        (1, [4, 1, 0], False),
        (1, [4, 1, 9], False),
    ],
)
def test_top_k(is_sorted, indices, right, device):
    x = floats(1, 5, 5, 5, 7)
    case = Case(f"y, i = TopK<sorted={is_sorted}>(x, k)", outputs="y i", x=x, k=[3])
    values = x.take(indices, mode="clip")
    assert (not case.judge(values, np.array(indices), device=device).outside) == right
    assert case.judge(values + 1, np.array(indices), device=device).outside


def test_arg_max_may_pick_what_its_allowance_permits(device):
    x = floats(1, 3, 3 + 2**-22, 2.999)
    exact, fused = Case("y = ArgMax(x)", x=x), Case("s = Sqrt(x) y = ArgMax(s)", x=x)
    assert [not exact.judge(np.array([i]), device=device).outside for i in range(5)] == [0, 0, 1, 0, 0]
    assert [not fused.judge(np.array([i]), device=device).outside for i in range(5)] == [0, 1, 1, 0, 0]


@pytest.mark.parametrize("storage_order", [0, 1])
def test_max_pool_indices_point_at_a_maximum_of_their_own_window(storage_order, device):
    body = f"y, i = MaxPool<kernel_shape=[2,2], strides=[2,2], storage_order={storage_order}>(x)"
    case = Case(body, outputs="y i", x=np.ones((1, 2, 4, 6), np.float32))
    y, indices = case.run()
    assert not case.judge(y, indices + 1, device=device).outside
    assert case.judge(y, indices + 2, device=device).outside
    noisy = Case(body, outputs="y i", x=IMAGE)
    y, indices = noisy.run()
    assert not noisy.judge(y, indices, device=device).outside
    assert noisy.judge(y, indices ^ 1, device=device).outside


def keeps(kept, overlap=0.5, scores=(0.9, 0.8, 0.7), cut=0.1, most=9):
    """The second box has an IoU of exactly 0.5 with the first; the third lies apart."""
    boxes = floats([0, 0, 2, 2], [0, 0, 2, 1], [5, 5, 6, 6])[None]
    limits = {"most": [most], "overlap": floats(overlap), "cut": floats(cut)}
    case = Case("y = NonMaxSuppression(b, s, most, overlap, cut)", b=boxes, s=floats(*scores)[None, None], **limits)
    return not case.judge(np.array([[0, 0, index] for index in kept], np.int64).reshape(-1, 3)).outside


def test_suppression_on_and_near_the_iou_cut():
    assert keeps([0, 1, 2])
    assert not keeps([0, 2])
    for near in (0.5 - 2**-25, 0.5 + 2**-24):
        assert keeps([0, 1, 2], near)
        assert keeps([0, 2], near)
    assert not keeps([0, 1, 2], 0.499)


def test_suppression_by_score():
    assert keeps([1, 2], 0.4, scores=(0.9, 0.9, 0.7))
    assert not keeps([1, 2], 0.4)
    assert not keeps([0, 2, 1])
    assert not keeps([0, 1, 2], cut=0.7)
    assert not keeps([0, 1])
    assert not keeps([0, 0, 1, 2])
    assert not keeps([])
    assert keeps([1], scores=(0.9, 0.9, 0.7), most=1)
    assert not keeps([0, 1], most=1)


def quantizing(x, scale):
    return Case("y = QuantizeLinear(x, s, z)", x=x, s=np.float32(scale), z=np.uint8(10))


def test_quantization_goes_either_way_only_near_an_inexact_tie():
    near = quantizing(floats(0.75, 0.7), 0.3)
    errors = [near.judge(np.array([level, 12], np.uint8)) for level in (12, 13)]
    assert not any(error.outside for error in errors)
    assert [OTHER_SIDE in (error.note or "") for error in errors].count(True) == 1
    assert near.judge(np.array([12, 13], np.uint8)).outside == 1
    assert quantizing(floats(1.25), 0.5).judge(np.array([13], np.uint8)).outside


QDQ = "q = QuantizeLinear(x, s, z) d = DequantizeLinear(q, s, z) {} y = QuantizeLinear(r, s, z)"


@pytest.mark.parametrize(
    "middle",
    [
        "r = AveragePool<kernel_shape=[2,2]>(d)",
        "k = DequantizeLinear(w, t) r = Conv(d, k)",
        "r = Sigmoid(d)",
        "r = Add(d, d)",
    ],
)
def test_fused_integer_kernels_pass_and_a_step_too_many_does_not(middle, device):
    parameters = {"s": np.float32(0.03), "z": np.uint8(127), "t": np.float32(0.004)}
    case = Case(QDQ.format(middle), x=IMAGE, w=(WEIGHTS * 150).astype(np.int8), constants="s z t w", **parameters)
    (y,) = case.run()
    assert not case.judge(y, device=device).outside
    assert case.judge(y ^ 1, device=device).outside > y.size / 2


def test_dynamic_quantization_fused_into_a_product(device):
    body = """q, s, z = DynamicQuantizeLinear(x) p = MatMulInteger(q, w, z) c = Cast<to=1>(p)
        both = Mul(s, t) y = Mul(c, both)"""
    case = Case(body, x=ROWS, w=(normal(384, 32) * 15).astype(np.int8), t=np.float32(0.01), constants="w t")
    (y,) = case.run()
    assert not case.judge(y, device=device).outside
    assert case.judge(y * np.float32(1.0001), device=device).outside


def test_int8_activations_need_low_precision():
    w = normal(384, 32, seed=1)
    step = np.abs(ROWS).max(-1, keepdims=True) / 127
    case, y = Case("y = MatMul(x, w)", x=ROWS, w=w), (ROWS / step).round() * step @ w
    assert case.judge(y).outside
    error = case.judge(y, low_precision=True)
    assert (error.outside, error.precision) == (0, "low-precision")
    assert case.judge(y * np.float32(1.2), low_precision=True).outside


@pytest.mark.parametrize(
    ("last", "low", "high"),
    [
        ("y = Floor(r)", floats(2, 2), floats(3, 2)),
        ("y = Cast<to=7>(r)", np.array([2, 2]), np.array([3, 2])),
        ("y = GreaterOrEqual(r, w)", np.array([False, False]), np.array([True, False])),
        ("c = Less(r, w) y = Where(c, x, w)", floats(9, 8), floats(3, 8)),
    ],
)
def test_a_step_after_a_hidden_rounding_goes_either_way(last, low, high):
    case = Case(f"r = Sqrt(x) {last}", x=floats(9, 8), w=floats(3, 3))
    assert not case.judge(low).outside
    assert not case.judge(high).outside
    assert case.judge(high[::-1].copy()).outside


def first_node(body, **inputs):
    return load_model(Case(body, **inputs).proto).graph[0]


@pytest.mark.parametrize(
    ("body", "defined", "open_case", "words"),
    [
        ("y = Cast<to=12>(a)", [floats(-0.5, 3)], [floats(-2)], "a cast of -2 to uint32"),
        ("y = Div(a, b)", [floats(1), floats(0)], [np.array([1]), np.array([0])], "division by zero"),
        ("y = ArgMax(a)", [floats(np.inf)], [floats(np.nan)], "ArgMax of NaN"),
        *(
            (
                f"y = {op}(a, b, c)",
                [floats(0, 0), np.reshape([0, 1], shape), floats(1, 2)],
                [floats(0, 0), np.reshape([1, -1], shape), floats(1, 2)],
                "duplicate indices",
            )
            for op, shape in [("ScatterND", (2, 1)), ("ScatterElements", (2,))]
        ),
        (
            'y = GridSample<mode="bicubic", padding_mode="border">(a, b)',
            [normal(1, 1, 4, 4), floats(0.7, -0.7).reshape(1, 1, 1, 2)],
            [normal(1, 1, 4, 4), floats(0.7, -0.8).reshape(1, 1, 1, 2)],
            "beyond the border",
        ),
    ],
)
def test_undefined_cases_are_named(body, defined, open_case, words):
    node = first_node(body, **dict(zip("abc", defined, strict=False)))
    assert undefined(node, defined) is None
    assert words in undefined(node, open_case)


def test_a_negative_cast_to_unsigned_follows_the_cpu(device):
    case = Case("y = Cast<to=12>(x)", x=floats(-2, 3))
    assert not case.judge(np.array([2**32 - 2, 3], np.uint32), device=device).outside
    assert case.judge(np.array([0, 3], np.uint32), device=device).outside == 1


@pytest.mark.parametrize("training", [False, True])
def test_dropout_is_random_only_in_training(training):
    assert (
        is_random(first_node("y = Dropout(x, r, t)", x=ROWS, r=np.float32(0.5), t=training, constants="t")) == training
    )
