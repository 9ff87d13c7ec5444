"""Where ONNX permits several results, the oracle says which one a side gave."""

import numpy as np
import pytest
from ops.oracle.families import floats
from ops.oracle.judging import Case

from graphs import normal
from onnxval.ops.oracle import OTHER_SIDE

f32 = np.float32
RAMP = np.arange(5, dtype=f32).reshape(1, 1, 1, 5)


def readings(case, *results):
    """The reading of each result, all of which must be right. A tuple holds several outputs."""
    errors = [case.judge(*(result if isinstance(result, tuple) else [result])) for result in results]
    assert [error.outside for error in errors] == [0] * len(results)
    return [error.reading for error in errors]


@pytest.mark.parametrize(
    ("mode", "roi", "scale", "literal", "words"),
    [
        ("asymmetric", [], 1.1, np.arange(5) / 1.1, ("copies an input", "resamples an input")),
        ("tf_crop_and_resize", [0, 0, 0, 0, 1, 1, 1, 0.5], 1, np.arange(5) / 2, ("ignores the crop", "crops an axis")),
        ("align_corners", [], 0.7, np.arange(3) * 4 / 2.5, ("by the whole output", "by the fractional")),
    ],
)
def test_resize_as_onnx_runtime_does_it_and_to_the_letter(mode, roi, scale, literal, words):
    body = f'y = Resize<mode="linear", coordinate_transformation_mode="{mode}">(x, roi, scales)'
    case = Case(body, x=RAMP, roi=f32(roi), scales=floats(1, 1, 1, scale))
    ort, letter = readings(case, case.run()[0], f32(literal).reshape(1, 1, 1, -1))
    assert ort.startswith("as ONNX Runtime does") and words[0] in ort
    assert letter.startswith("as the specification says") and words[1] in letter


@pytest.mark.parametrize(
    "case",
    [
        # Both readings give the same on a flat image.
        Case('y = Resize<mode="linear">(x, , s)', x=np.ones_like(RAMP), s=floats(1, 1, 1, 1.1)),
        Case('y = Resize<mode="linear">(x, , s)', x=RAMP, s=floats(1, 1, 1, 2)),
        Case("y = Relu(x)", x=floats(-np.inf, np.inf, 1)),
        Case("y = Add(x, x)", x=floats(np.nan, 1)),
        Case("c = MatMul(x, x) y = Sigmoid(c)", x=normal(8, 8)),
        Case("y = ArgMax(x)", x=floats(1, 1, 2)),
        Case("v, y = TopK(x, k)", outputs="v y", x=floats(1, 1, 2, 3), k=[2]),
        Case("v, y = MaxPool<kernel_shape=[1,2]>(x)", outputs="v y", x=RAMP),
    ],
)
def test_one_right_result_has_no_reading(case):
    assert readings(case, tuple(case.run())) == [None]


def test_a_wrong_result_has_no_reading():
    error = Case("y = Relu(x)", x=floats(np.nan, 1)).judge(floats(0, 2))
    assert (error.outside, error.reading) == (1, None)


def test_nan_where_onnx_leaves_it_open():
    kept, dropped = readings(Case("y = Relu(x)", x=floats(np.nan, 1)), floats(np.nan, 1), floats(0, 1))
    assert "passes NaN on" in kept and "gives 0 for NaN" in dropped


def test_an_infinity_cast_to_an_integer():
    low, high = readings(Case("y = Cast<to=3>(x)", x=floats(np.inf, 1)), np.int8([0, 1]), np.int8([127, 1]))
    assert "gives 0 for" in low and "gives 127 for" in high


def test_an_overflow():
    case = Case("y = Add(x, x)", x=np.float16([40000]))
    assert readings(case, np.float16([np.inf]), floats(80000)) == ["it overflows to infinity", None]


def test_the_rounding_of_resized_integers():
    body = 'y = Resize<mode="linear", coordinate_transformation_mode="asymmetric">(x, , s)'
    case = Case(body, x=np.uint8([[0, 3]]), s=floats(1, 2))
    nearest, down = readings(case, np.uint8([[0, 2, 3, 3]]), np.uint8([[0, 1, 3, 3]]))
    assert "it rounds" in nearest and "does not round" in down


def test_an_unsorted_top_k():
    case = Case("v, i = TopK<sorted=0>(x, k)", outputs="v i", x=floats(1, 2, 3), k=[2])
    results = (floats(3, 2), np.array([2, 1])), (floats(2, 3), np.array([1, 2])), (floats(2, 3), None)
    assert readings(case, *results) == [f"it gives the top 2 {order}" for order in ("sorted", "unsorted", "unsorted")]


@pytest.mark.parametrize(
    ("case", "other"),
    [
        (Case("y = ArgMax(x)", x=floats(2, 2)), [1]),
        (Case("v, i = TopK(x, k)", outputs="v i", x=floats(2, 2), k=[1]), [1]),
        (Case("v, i = MaxPool<kernel_shape=[2]>(x)", outputs="v i", x=f32([[[2, 2]]])), [[[1]]]),
        (
            Case("y = NonMaxSuppression(b, s, k)", b=f32([[[0, 0, 1, 1]] * 2]), s=f32([[[0.5, 0.5]]]), k=[9]),
            [[0, 0, 1]],
        ),
    ],
)
def test_tied_indices(case, other):
    *values, indices = case.run()
    first, second = readings(case, (*values, indices), (*values, np.array(other)))
    assert first == "it takes equal values in the order of their indices"
    assert second not in (None, first) and "equal" in second


def test_a_tie_inside_a_fused_region():
    case = Case("q = QuantizeLinear(x, s) d = DequantizeLinear(q, s) y = Neg(d)", x=floats(7.5, 3), s=f32(3))
    even, odd = readings(case, floats(-6, -3), floats(-9, -3))
    assert even is None and "tie" in odd


def test_a_cast_to_half_that_may_be_skipped():
    x = normal(50)
    case = Case("h = Cast<to=10>(x) y = Cast<to=1>(h)", x=x)
    skipped, rounded = readings(case, x, f32(np.float16(x)))
    assert skipped is None and "half precision" in rounded


def test_a_small_jump_at_a_boundary_is_still_noted():
    """The allowance there is twice the image's peak, of which this jump is under a hundredth."""
    body = 'y = Resize<mode="linear", coordinate_transformation_mode="tf_crop_and_resize">(x, roi, , sizes)'
    case = Case(body, x=f32([[100, 50, 1]]), roi=floats(0, 0, 1, 1), sizes=[1, 2])
    inside, outside = (case.judge(f32([[100, last]])) for last in (1, 0))
    assert (inside.outside, inside.note, outside.outside) == (0, None, 0) and OTHER_SIDE in outside.note
