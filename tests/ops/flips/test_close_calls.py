"""A flip is a close call only if rounding can have tipped it."""

import numpy as np
import pytest

from graphs import normal
from onnxval.ops.flips import Observed, find_flips, find_near_flips

f32 = np.float32
GREATER = "(float[N] x, float t) => (y) { y = Greater(x, t) }"
TOP_K = "(float[R,N] x, int64[1] k) => (v, i) { v, i = TopK(x, k) }"
NMS = """(float[1,N,4] boxes, float[1,1,N] x, int64[1] limit, float[1] iou, float[1] cut) => (y) {
    y = NonMaxSuppression(boxes, x, limit, iou, cut)
}"""
SCORES = [0.01, 0.02, 0.7, 0.03]
LOGITS = [-6, -9, 4, -7]


def closeness(values):
    return [flip.close for flip in find_flips(*values)]


def apart(scores):
    """The inputs of an NMS whose boxes do not overlap."""
    boxes = f32([[0, 0, 1, 1]]) + 2 * np.arange(len(scores), dtype=f32)[:, None]
    return {"boxes": boxes[None], "x": f32([[scores]]), "limit": np.array([999]), "iou": f32([0.5]), "cut": f32([0.25])}


@pytest.mark.parametrize(
    ("reference", "candidate", "cut", "others", "close"),
    [
        (0.5004, 0.4998, 0.5, SCORES, True),
        (0.897, 0.002, 0.25, SCORES, False),
        (0.6, 0.4, 0.5, SCORES, False),
        (0.30, 0.20, 0.25, [300, 640, 1000], False),
        (0.30, 0.20, 0.25, [-300, 640, -1000], False),
        (1e-7, -1e-7, 0, SCORES, True),
        (1e-7, -1e-7, 0, [], True),
        (1e-7, 0, 0, [0, 0, 0, 0, 2, 3], True),
        (1e-7, -1e-7, 0, [2e-7, 1e-7, -3e-7], False),
        (0.5, -0.5, 0, [-1e9, -1e9, -1e9, 1], False),
        (0.11, 0.09, 0.1, LOGITS, True),
        (0.11, 0.09, 0.1, SCORES, False),
        (2, -2, 0.1, LOGITS, False),
        (0.5001, np.nan, 0.5, SCORES, False),
        (np.inf, 0.4999, 0.5, SCORES, False),
    ],
)
def test_a_threshold(sides, reference, candidate, cut, others, close):
    feed = {"x": f32([reference, *others]), "t": np.array(cut, f32)}
    assert closeness(sides(GREATER, feed, {"x": f32([candidate, *others])})) == [close]


def test_a_threshold_that_is_itself_far_off(sides):
    feed = {"x": f32([0.5, 0.9]), "t": np.array(0.4999, f32)}
    assert closeness(sides(GREATER, feed, {"t": np.array(0.5001, f32)})) == [True]
    assert closeness(sides(GREATER, feed, {"t": np.array(0.8, f32)})) == [False]


@pytest.mark.parametrize(
    ("reference", "candidate", "close"),
    [
        ([0.5004, 0.5], [0.4998, 0.5], True),
        ([0.5, 0.5], [0.5, 0.5001], True),
        ([0.9, 0.5], [0.1, 0.5], False),
        ([0.5, 0.1], [0.5, 0.9], False),
        # A tie on one side does not excuse the other.
        ([0, 0.897], [0, 0], False),
    ],
)
def test_an_overtaking(sides, reference, candidate, close):
    values = sides("(float[2] x) => (y) { y = ArgMax(x) }", {"x": f32(reference)}, {"x": f32(candidate)})
    assert closeness(values) == [close]


@pytest.mark.parametrize(
    ("node", "reference", "candidate", "close"),
    [
        ("Floor(x)", 0.05, -0.05, True),
        ("Floor(x)", 100.2, 99.8, False),
        ("Round(x)", 4e6 + 0.25, 4e6 + 0.75, True),
        ("Cast<to=6>(x)", 3.01, 2.99, True),
        ("Cast<to=9>(x)", 1e-7, 0, True),
        ("Cast<to=9>(x)", 0.1, 0, False),
        ("QuantizeLinear(x, s)", 25.1, 24.9, True),
        ("QuantizeLinear(x, s)", 28, 22, False),
    ],
)
def test_a_rounding(sides, node, reference, candidate, close):
    feed = {"x": f32([reference, 1, 1]), "s": np.array(10, f32)}
    values = sides(f"(float[3] x, float s) => (y) {{ y = {node} }}", feed, {"x": f32([candidate, 1, 1])})
    assert closeness(values) == [close]


@pytest.mark.parametrize(("shift", "close"), [(0.002, True), (0.4, False)])
def test_a_sampler(sides, shift, close):
    text = '(float[1,1,4,4] x, float[1,1,1,2] grid) => (y) { y = GridSample<mode="nearest">(x, grid) }'
    feed = {"x": normal(1, 1, 4, 4), "grid": f32([[[[-0.001, 0.2]]]])}
    assert closeness(sides(text, feed, {"grid": feed["grid"] + f32([shift, 0])})) == [close]


def test_requantizing_is_close_by_one_level_only(sides):
    text = "(uint8[5] a, float s, uint8 z) => (uint8[5] y) { y = com.microsoft.QLinearAdd(a,s,z,a,s,z,s,z) }"
    node, seen, _ = sides(text, {"a": np.ones(5, np.uint8), "s": np.array(1, f32), "z": np.array(0, np.uint8)}, {})
    assert closeness([node, seen, Observed(seen.inputs, [np.uint8([1, 3, 1, 3, 4])])]) == [True, True, False]


NEAR, OVER = [0.2501] * 250, [0.2499] * 250


@pytest.mark.parametrize(
    ("text", "reference", "candidate"),
    [
        (GREATER, {"x": f32([*NEAR, 0.9]), "t": np.array(0.25, f32)}, [*OVER, 0.1]),
        ("(float[N] x) => (y) { y = Floor(x) }", {"x": f32([1.001] * 9 + [5])}, [0.999] * 9 + [2]),
        (TOP_K, {"x": f32([[0.5, 0.499]] * 9 + [[0.9, 0.1]]), "k": np.array([1])}, [[0.499, 0.5]] * 9 + [[0.1, 0.9]]),
        (TOP_K, {"x": f32([[0.5, 0.499]] * 9 + [[0.9, 0.1]]), "k": np.array([2])}, [[0.499, 0.5]] * 9 + [[0.1, 0.9]]),
        (TOP_K, {"x": f32([[0.5] * 5 + [0.499] * 5]), "k": np.array([5])}, [[0.499] * 4 + [0.1] + [0.5] * 5]),
        (NMS, apart([*NEAR, 0.25005]), [[[*OVER, 0.1]]]),
    ],
)
def test_a_far_flip_is_listed_among_many_close_ones(sides, text, reference, candidate):
    assert closeness(sides(text, reference, {"x": f32(candidate)})) == [True, True, False]


@pytest.mark.parametrize(
    ("text", "reference", "near", "far"),
    [
        (GREATER, {"x": f32([0.501]), "t": np.array(0.5, f32)}, [0.51], [0.9]),
        # The noise on a neighbour says nothing of a value far from the threshold.
        (GREATER, {"x": f32([0.501, 0.7]), "t": np.array(0.5, f32)}, [0.51, 0.7], [0.99, 0.7]),
        ("(float[N] x) => (y) { y = Floor(x) }", {"x": f32([30.001])}, [30.01], [30.9]),
        (TOP_K, {"x": f32([[0.5, 0.499]]), "k": np.array([1])}, [[0.51, 0.499]], [[0.9, 0.499]]),
        (NMS, apart([0.2501]), [[[0.251]]], [[[0.8]]]),
    ],
)
def test_near_flips_are_near(sides, text, reference, near, far):
    assert [(flip.close, flip.count) for flip in find_near_flips(*sides(text, reference, {"x": f32(near)}))] == [
        (True, 1)
    ]
    assert find_near_flips(*sides(text, reference, {"x": f32(far)})) == []
