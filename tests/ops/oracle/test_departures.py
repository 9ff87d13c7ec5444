"""Where ONNX Runtime and the specification part: a named fault, or a named reading, but never a bare one."""

import numpy as np
import pytest
from ops.oracle.auditing import audited, finding, one_node
from ops.oracle.judging import Case
from ops.semantics.nodes import f32, i64

from graphs import normal, parse
from onnxval.audit.findings import Right, Wrong
from onnxval.comparison.verdict import without_disputes
from scripted import Scripted, gain

IMAGE = normal(1, 2, 8)
DILATED_SAME = {"kernel_shape": [3], "dilations": [2], "auto_pad": "SAME_UPPER"}
LEVELS = np.array([[[152, 157, 171]]], np.uint8), np.float32(0.1), np.uint8(100), np.float32(0.1), np.uint8(100)
OVERHANG = {"strides": [3], "kernel_shape": [2], "pads": [1, 0], "ceil_mode": 1, "count_include_pad": 1}
BACKWARD = normal(5), i64(-1), i64(2**63 - 1), i64(0), i64(-1)


@pytest.mark.parametrize(
    ("node", "words"),
    [
        *((one_node(op, IMAGE, **DILATED_SAME), "dilations") for op in ("MaxPool", "AveragePool", "LpPool")),
        (one_node("MaxPool", np.full((1, 1, 2, 2), -np.inf, np.float32), kernel_shape=[2, 2]), "-inf"),
        (one_node("Slice", *BACKWARD), "backward to the start"),
        (one_node("Mod", i64(2**53 + 1), i64(7), fmod=1), "float64"),
        (one_node("Pow", i64(3), i64(39)), "float64"),
        (one_node("ReduceSum", i64(2**53 + 1, 2)), "float64"),
        (one_node("ReduceMax", normal(0, 3), i64(-1)), "negative axis"),
        (one_node("ArgMax", normal(0, 3), axis=-1), "negative axis"),
        (one_node("Pad", normal(3, 4), i64(1, 5, 3, 4), mode="wrap"), "wraps"),
        (one_node("Gemm", normal(3, 0), normal(0, 2), normal(2), beta=2.0), "beta"),
    ],
)
def test_a_departure_is_a_fault_that_says_so(node, words):
    found = audited(*node)
    assert words in found.of("node").diagnosis
    assert without_disputes((found, found), {})[1].wrong
    assert isinstance(finding(node, Scripted()), Right)


def test_misordered_int64_is_named_on_the_processors_that_have_it():
    found = finding(one_node("Max", i64(2**31 + 5, 7, 7, 7), i64(3, 3, 3, 3)))
    assert isinstance(found, Right) or "low 32 bits" in found.diagnosis


def test_a_norm_that_overflows_on_the_way_is_named():
    assert "overflow" in finding(one_node("LpNormalization", f32(1e20, 1))).diagnosis


def test_another_kernel_is_excused_only_for_the_same_result():
    node = one_node("Gemm", normal(3, 0), normal(0, 2), normal(2), beta=2.0)
    assert "beta" in finding(node, Scripted(changes={"y0": gain(0.5)})).diagnosis
    other = finding(node, Scripted(changes={"y0": gain(0.7)}))
    assert isinstance(other, Wrong) and other.diagnosis is None


@pytest.mark.parametrize(
    ("node", "on_ort", "on_table"),
    [
        (one_node("ReduceMean", normal(0, 2), i64(0)), "gives 0 as the mean", "gives nan as the mean"),
        (one_node("com.microsoft.QLinearAveragePool", *LEVELS, **OVERHANG), "it counts", "does not count"),
    ],
)
def test_an_open_case_names_the_reading(node, on_ort, on_table):
    assert on_ort in finding(node).own.reading
    assert on_table in finding(node, Scripted()).own.reading


@pytest.mark.parametrize(
    "node",
    [
        one_node("Clip", np.array([np.inf, 1], np.float16), np.float16(0)),
        one_node("Mod", np.full(8, 1e308), np.float64(0.5), fmod=1),
        one_node("Pow", np.array([100, 2], np.int32), np.int32(7)),
        one_node("ReduceSum", np.array([[2**31 - 2] * 2, [1, 2]], np.int32), i64(1)),
        one_node("Cast", f32(-3e38, 3e38, 1), to=12),
        one_node("Hardmax", f32(1, np.nan, 2)),
        one_node("Shrink", np.float64(0.873)),
        one_node("MeanVarianceNormalization", normal(2, 2, 2, 2) / 10_000),
        one_node(
            "Resize", normal(1, 1, 1, 3), None, None, i64(1, 1, 4, 5), coordinate_transformation_mode="align_corners"
        ),
    ],
    ids=lambda node: node[0].graph.name,
)
def test_an_edge_case_blames_no_healthy_run(node):
    assert isinstance(finding(node), Right)


def test_an_overflow_excuses_only_its_own_element():
    case = Case("y = Pow(x, w)", x=np.array([100, 2], np.int32), w=np.int32(7))
    assert case.judge(np.array([5, 129], np.int32)).outside == 1


def test_a_ragged_sequence_may_be_an_output():
    model = parse("(float[3] x) => (seq(float[N]) y) { y = SplitToSequence(x, parts) }", parts=i64(1, 2))
    assert [type(each) for each in audited(model, {"x": normal(3)}).findings] == [Right]


def test_a_cast_to_float16_that_one_reader_skips_blames_nothing():
    model = parse(
        "(float[8,8] x) => (float16[8,8] y) { h = Cast<to=10>(x) t = Transpose(h) y = Sub(h, t) }",
    )
    assert {type(each) for each in audited(model, {"x": 1 + normal(8, 8) / 100}).findings} == {Right}
