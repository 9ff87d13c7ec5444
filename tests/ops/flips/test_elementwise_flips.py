import ml_dtypes
import numpy as np
import pytest

from graphs import normal, parse
from onnxval.load.model import load_model
from onnxval.numerics.margins import figures, ulps
from onnxval.ops.flips import Observed, find_flips, find_near_flips, is_decision, selects_rows

f32 = np.float32


def above(value, steps=1):
    value = f32(value)
    for _ in range(abs(steps)):
        value = np.nextafter(value, f32(np.inf if steps > 0 else -np.inf))
    return value


def floats(*values):
    return np.array(values, f32)


@pytest.mark.parametrize(
    ("a", "b", "dtype", "expected"),
    [
        (above(0.25, -2), above(0.25, 3), f32, 5),
        (above(0, -2), above(0, 1), f32, 3),
        (1, 1 + 2**-10, np.float16, 1),
        (-1, -2, ml_dtypes.bfloat16, 128),
        (1, 1 + 2**-52, np.float64, 1),
        (3, 7, np.int8, 4),
    ],
)
def test_ulps_count_the_values_between(a, b, dtype, expected):
    assert ulps(float(a), float(b), np.dtype(dtype)) == expected


def test_figures_tell_close_values_apart():
    assert figures(0.25, float(above(0.25)), 0.25) == ["0.25", "0.25000003", "0.25"]


@pytest.mark.parametrize(
    ("node", "decides", "selects"),
    [
        ("Greater(x, x)", True, True),
        ("ArgMax(x)", True, True),
        ("NonZero(x)", True, True),
        ("Floor(x)", True, False),
        ("Cast<to=7>(x)", True, False),
        ("Cast<to=10>(x)", False, False),
        ("Cast<to=6>(n)", False, False),
        ("Resize(x, , x)", True, False),
        ('Resize<mode="linear">(x, , x)', False, False),
        ("com.microsoft.QLinearSigmoid(x, x, x, x, x)", True, False),
        ("local.Greater(x, x)", False, False),
        ("Relu(x)", False, False),
    ],
)
def test_which_nodes_decide(node, decides, selects):
    found = load_model(parse(f"(float[2] x, int64[2] n) => (y) {{ y = {node} }}")).graph[0]
    assert (is_decision(found), selects_rows(found)) == (decides, selects)


@pytest.mark.parametrize("test", ["Greater(x, t)", "Less(t, x)", "LessOrEqual(x, t)", "Equal(x, t)"])
def test_a_comparison_gives_element_values_threshold_and_margin(sides, test):
    text = f"(float[1,3] x, float t) => (bool[1,3] y) {{ y = {test} }}"
    reference = {"x": floats([0.1, 0.25, 0.9]), "t": np.array(0.25, f32)}
    (flip,) = find_flips(*sides(text, reference, {"x": floats([0.11, above(0.25, 3), 0.8])}))
    assert (flip.kind, flip.element, flip.threshold, flip.margin_ulps) == ("compare", [0, 1], 0.25, 3)
    assert (flip.reference, flip.candidate) == (0.25, above(0.25, 3))
    assert flip.description == "element [0, 1] is 0.25 on reference, 0.2500001 on candidate, threshold 0.25"


def test_many_flips_are_counted_not_listed(sides):
    text = "(float[N] x, float t) => (bool[N] y) { y = Greater(x, t) }"
    flips = find_flips(*sides(text, {"x": np.zeros(500, f32), "t": np.zeros((), f32)}, {"x": np.ones(500, f32)}))
    assert [flip.count for flip in flips] == [500] * 3


def test_nothing_flips_where_the_shapes_have_parted(sides):
    text = "(float[N] x) => (float[N] y) { y = Floor(x) }"
    assert find_flips(*sides(text, {"x": floats(1, 2)}, {"x": floats(0.9)})) == []


@pytest.mark.parametrize(
    ("node", "reference", "candidate", "step"),
    [
        ("Floor(x)", 3, above(3, -1), 3),
        ("Ceil(x)", -3, above(-3), -3),
        ("Round(x)", 2.5, above(2.5), 2.5),
        ("Cast<to=7>(x)", -1, above(-1), -1),
        ("Cast<to=9>(x)", 0, 1e-30, 0),
        ("Sign(x)", -1e-9, 1e-9, 0),
        ("NonZero(x)", 0, 1e-9, 0),
        ("ThresholdedRelu<alpha=2.0>(x)", 2, above(2), 2),
    ],
)
def test_a_step_between_the_sides_is_a_flip(sides, node, reference, candidate, step):
    text = f"(float[2] x) => (y) {{ y = {node} }}"
    (flip,) = find_flips(*sides(text, {"x": floats(7.2, reference)}, {"x": floats(7.3, candidate)}))
    assert (flip.element, flip.threshold, flip.reference, flip.candidate) == ([1], step, f32(reference), f32(candidate))


def test_a_nan_is_not_a_rounding_flip(sides):
    text = "(float[2] x) => (y) { y = Floor(x) }"
    assert find_flips(*sides(text, {"x": floats(np.nan, 1)}, {"x": floats(np.nan, np.inf)})) == []


def test_quantization_uses_the_scale_of_the_channel(sides):
    text = "(float[1,2] x, float[2] s, int8[2] z) => (y) { y = QuantizeLinear(x, s, z) }"
    reference = {"x": floats([0.3, 1.25]), "s": floats(0.1, 0.5), "z": np.array([0, 3], np.int8)}
    (flip,) = find_flips(*sides(text, reference, {"x": floats([0.3, above(1.25)])}))
    assert (flip.kind, flip.element, flip.threshold, flip.margin_ulps) == ("round", [0, 1], 2.5, 1)
    assert flip.description.endswith("giving 5 and 6")


def test_dynamic_quantization_uses_each_sides_own_scale(sides):
    text = "(float[3] x) => (y, s, z) { y, s, z = DynamicQuantizeLinear(x) }"
    (flip,) = find_flips(*sides(text, {"x": floats(0, 100.5, 255)}, {"x": floats(0, 100.5, 254.99)}))
    assert (flip.element, flip.threshold, flip.reference) == ([1], 100.5, 100.5)
    assert flip.candidate == pytest.approx(100.504, abs=1e-3)


def test_a_quantized_operator_flips_only_on_the_same_inputs(sides):
    text = "(uint8[2] a, float s, uint8 z, float r) => (uint8[2] y) { y = com.microsoft.QLinearAdd(a,s,z,a,s,z,r,z) }"
    feed = {"a": np.array([4, 5], np.uint8), "s": np.array(1, f32), "z": np.array(0, np.uint8), "r": np.array(4, f32)}
    node, seen, other = sides(text, feed, {"a": np.array([4, 9], np.uint8)})
    assert find_flips(node, seen, other) == []
    (flip,) = find_flips(node, *(Observed(seen.inputs, [np.uint8([2, level])]) for level in (2, 3)))
    assert (flip.kind, flip.element, flip.threshold) == ("round", [1], 2.5)


@pytest.mark.parametrize(("closest", "warned"), [(0.50002, True), (0.51, False)])
def test_a_near_flip_needs_a_margin_below_the_noise(sides, closest, warned):
    text = "(float[3] x, float t) => (y) { y = Greater(x, t) }"
    reference = {"x": floats(0.3, closest, 0.7), "t": np.array(0.5, f32)}
    near = find_near_flips(*sides(text, reference, {"x": floats(0.3001, closest + 1e-5, 0.7001)}))
    assert [flip.element for flip in near] == [[1]] * warned


def test_a_size_beside_a_step_is_a_near_flip_but_a_large_tensor_has_none(sides):
    text = "(float[N] x) => (y) { y = Floor(x) }"
    (flip,) = find_near_flips(*sides(text, {"x": floats(4.5, 3.0001)}, {"x": floats(4.6, 3.001)}))
    assert (flip.element, flip.threshold) == ([1], 3)
    large = normal(5000)
    assert find_near_flips(*sides(text, {"x": large}, {"x": large + f32(0.01)})) == []


TOP_K = "(float[N,2] x, int64[1] k) => (v, i) { v, i = TopK<axis=0>(x, k) }"


def column(*values):
    return {"x": np.stack([np.arange(len(values), dtype=f32), floats(*values)], axis=1), "k": np.array([2])}


def test_top_k_names_the_element_that_lost_its_place(sides):
    (flip,) = find_flips(*sides(TOP_K, column(0.9, 0.502, 0.5, 0.1), column(0.9, 0.5, 0.502, 0.1)))
    assert (flip.kind, flip.element, flip.tie) == ("order", [1, 1], False)
    assert flip.threshold == pytest.approx(0.501)
    assert "compete for the top 2" in flip.description


def test_equal_values_in_another_order_are_a_tie(sides):
    node, seen, _ = sides(TOP_K, column(0.5, 0.5, 0.1), {})
    values, indices = seen.outputs
    swapped = np.stack([indices[:, 0], indices[::-1, 1]], axis=1)
    (flip,) = find_flips(node, seen, Observed(seen.inputs, [values, swapped]))
    assert (flip.tie, flip.margin_ulps, flip.count) == (True, 0, 2)


def test_top_k_warns_only_of_the_last_place(sides):
    assert not find_near_flips(*sides(TOP_K, column(0.9, 0.8999, 0.5), column(0.901, 0.9009, 0.5)))
    (flip,) = find_near_flips(*sides(TOP_K, column(0.9, 0.5001, 0.5), column(0.9, 0.5011, 0.501)))
    assert flip.element == [1, 1]


@pytest.mark.parametrize(
    ("node", "sign"), [("ArgMax<axis=1>(x)", 1), ("ArgMin<axis=-1, keepdims=0>(x)", -1), ("Hardmax(x)", 1)]
)
def test_first_place_changes_hands(sides, node, sign):
    text = f"(float[2,3] x) => (y) {{ y = {node} }}"
    reference, candidate = floats([1, 2, 3], [2, 1, above(2, -1)]), floats([1, 2, 3], [2, 1, above(2, 2)])
    (flip,) = find_flips(*sides(text, {"x": sign * reference}, {"x": sign * candidate}))
    assert (flip.element, flip.threshold, flip.margin_ulps) == ([1, 0], 2 * sign, 2)


def test_a_vector_can_flip_and_nearly_flip(sides):
    text = "(float[3] x) => (y) { y = ArgMax<keepdims=0>(x) }"
    assert find_flips(*sides(text, {"x": floats(1, 2, 1.9)}, {"x": floats(1, 2, 2.1)}))[0].element == [1]
    assert find_near_flips(*sides(text, {"x": floats(1, 2, 1.9)}, {"x": floats(1, 2, 1.99)}))[0].element == [1]


def test_a_size_clipped_to_zero_is_no_near_miss(sides):
    text = "(float[4] x, float cut) => (bool[4] y) { y = GreaterOrEqual(x, cut) }"
    reference = {"x": floats(0, 0.5, 1, 2), "cut": np.array(0.001, f32)}
    assert find_near_flips(*sides(text, reference, {"x": floats(0, 0.51, 1.01, 2.01)})) == []
