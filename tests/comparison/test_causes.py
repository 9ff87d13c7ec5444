"""A cause is named only as far as the evidence reaches."""

import numpy as np
import pytest
import torch

import onnxval
from graphs import normal, parse
from onnxval.load.model import load_model
from onnxval.load.recording import RecordingWriter
from scripted import Scripted, as_tf32, one_ulp_up


def compare(model, candidate, inputs, **options):
    return onnxval.compare(model, [Scripted("healthy"), candidate], inputs, **options).comparisons[0]


@pytest.mark.parametrize("explain", [True, False])
def test_rounding_is_confirmed_by_noise_of_its_size(explain):
    model = parse(
        "(float[64] x) => (float[64] y) { [source] a = Exp(x) b = Mul(a, big) y = Sin(b) }", big=np.float32(1e7)
    )
    found = compare(model, Scripted(changes={"a": one_ulp_up}), {"x": normal(64)}, explain=explain)
    first = found.first_divergent
    assert (first.node, first.cause, first.confirmed) == ("source", "amplified", explain)
    assert found.origin.startswith("float32 rounding") and found.origin.endswith("no kernel is wrong")


@pytest.mark.parametrize("explain", [True, False])
def test_two_readings_of_the_specification_are_both_named(explain):
    text = """(float[1,1,5,5] x) => (float[1,1,H,W] y) {
        a = Tanh(x)
        [resize] b = Resize<mode="linear", coordinate_transformation_mode="align_corners">(a, , scales)
        y = Exp(b)
    }"""
    model = parse(text, scales=np.float32([1, 1, 0.7, 0.7]))
    found = onnxval.compare(model, "cpu,reference", {"x": normal(1, 1, 5, 5)}, explain=explain).comparisons[0]
    first = found.first_divergent
    assert (found.verdict, first.node, first.cause) == ("drift", "resize", "specification")
    assert (
        "on cpu, as ONNX Runtime does" in first.description
        and "on reference, as the specification" in first.description
    )
    assert "rounding" not in found.origin


def test_a_gap_that_opens_in_an_unjudged_region_is_unexplained():
    text = "(float[4,4] x) => (float y) { [first] a = Tanh(x) [exp] b = Exp(a) [det] c = Det(b) y = Neg(c) }"
    candidate = Scripted(changes={"a": one_ulp_up, "c": lambda value, call: value * 2}, hides={"b"})
    found = compare(parse(text), candidate, {"x": normal(4, 4)})
    assert (found.verdict, found.first_divergent.node, found.first_divergent.cause) == ("drift", "det", "unexplained")
    assert "rounding" not in found.origin and "no kernel is wrong" not in found.origin


def test_tf32_is_not_the_cause_if_the_gap_stays_without_it():
    text = "(float[4,4] x) => (float y) { a = MatMul(x, x) b = Tanh(a) [det] c = Det(b) y = Neg(c) }"
    candidate = Scripted(changes={"c": lambda value, call: value * 2}, tf32={"a": as_tf32}, hides={"b"})
    first = compare(parse(text), candidate, {"x": normal(4, 4)}).first_divergent
    assert (first.node, first.cause) == ("det", "unexplained")


def test_saved_outputs_alone_name_no_cause(tmp_path):
    model, x = parse("(float[8] x) => (float[8] y) { a = Tanh(x) y = Exp(a) }"), normal(8)
    with RecordingWriter(tmp_path / "run", load_model(model), "npu", {}) as writer:
        writer.begin_sample("one", {"x": x})
        writer.end_sample({"y": np.exp(np.tanh(x)) * np.float32(1.5)}, {})
    found = onnxval.compare(model, ["cpu", f"recorded:{tmp_path / 'run'}"]).comparisons[0]
    assert (found.verdict, found.coverage.judged, found.origin.split(":")[0]) == ("drift", 0, "unexplained")


NMS = """(float[1,2,4] all_boxes, float[1,1,2] {given}) => (int64[N,3] kept) {{
    {before}
    [nms] kept = NonMaxSuppression(all_boxes, {scores}, ten, half, cut)
}}"""


@pytest.mark.parametrize(("given", "before"), [("s", ""), ("raw", "s = Abs(raw)")])
@pytest.mark.parametrize(("twin_cut", "verdict"), [(0.25, "flip"), (0.2501, "fault")])
def test_a_restructured_twin_flips_at_its_nms(given, before, twin_cut, verdict):
    constants = {"ten": np.int64([10]), "half": np.float32([0.5])}
    model = parse(NMS.format(given=given, before=before, scores="s"), cut=np.float32([0.25]), **constants)
    rewritten = NMS.format(given=given, before=f"{before} up = Add(s, one) down = Sub(up, one)", scores="down")
    twin = parse(rewritten, one=np.float32(1), cut=np.float32([twin_cut]), **constants)
    score = np.nextafter(np.float32(0.25), np.float32(1)) if verdict == "flip" else 0.25005
    inputs = {"all_boxes": np.float32([[[0, 0, 9, 9], [20, 20, 29, 29]]]), given: np.float32([[[0.9, score]]])}
    found = onnxval.compare(model, "cpu", inputs, against=twin).comparisons[0]
    assert (found.verdict, found.first_divergent.node, found.first_divergent.confirmed) == (verdict, "nms", True)


def test_a_quantizers_flip_is_confirmed_by_forcing():
    text = """(float[4] x) => (float[4] y) {
        a = Sqrt(x) [quantize] q = QuantizeLinear(a, one) y = DequantizeLinear(q, one)
    }"""
    found = compare(
        parse(text, one=np.float32(1)), Scripted(changes={"a": one_ulp_up}), {"x": np.float32([6.25, 1, 4, 9])}
    )
    assert (found.verdict, found.first_divergent.node, found.first_divergent.confirmed) == ("flip", "quantize", True)


def test_a_samplers_flip_is_confirmed_by_forcing():
    text = """(float[1,1,4,4] x, float[1,1,2,2] raw) => (float[1,1,1,2] y) {
        grid = Tanh(raw)
        [sample] y = GridSample<mode="nearest">(x, grid)
    }"""
    inputs = {"x": normal(1, 1, 4, 4), "raw": np.float32([[[[0, 0.3], [0.3, 0.3]]]])}
    nudged = Scripted(changes={"grid": lambda value, call: torch.where(value == 0, -3e-7, value)})
    found = compare(parse(text), nudged, inputs)
    assert (found.verdict, found.first_divergent.node, found.first_divergent.confirmed) == ("flip", "sample", True)


def test_a_top_class_that_changes_within_the_gate_is_a_flip():
    model = parse("(float[1,4] x) => (float[1,4] output) { output = Gemm(x, w) }", w=np.eye(4, dtype=np.float32))
    nudged = Scripted(changes={"output": lambda value, call: value * torch.tensor([1, 1 + 4e-7, 1, 1])})
    found = compare(model, nudged, {"x": np.float32([[2 + 2**-22, 2, 0, 0]])})
    assert (found.verdict, found.first_divergent.node) == ("flip", "top-1")


def test_a_tie_on_one_side_only_is_no_reading_of_the_specification():
    model = parse("(float[2] x) => (int64 y) { [source] a = Exp(x) y = ArgMax<keepdims=0>(a) }")
    candidate = Scripted(changes={"a": lambda a, call: torch.stack([a[0], one_ulp_up(a[1])])})
    found = compare(model, candidate, {"x": np.float32([1, 1])})
    assert found.verdict == "flip" and found.origin.startswith("float32 rounding, most at source")
