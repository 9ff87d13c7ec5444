"""A classifier is recognised even where its output has a plain name."""

import numpy as np
import onnxruntime
import pytest

import onnxval
from graphs import normal, parse
from onnxval.detections import choose_reader
from onnxval.load.model import load_model

f32 = np.float32
WEIGHTS = {
    "w": normal(8, 10),
    "hidden": normal(8, 8),
    "w4": normal(8, 4),
    "b": normal(10),
    "bytes": np.int8(normal(8, 10) * 30),
    "s": f32(0.1),
    "image": np.array([0, 8, 1, 1]),
    "kernel": normal(10, 8, 1, 1),
}


def reader(body, rows=1, batch="N"):
    """For a graph whose last node makes its only output."""
    name = body.split(";")[-1].split("=")[0].strip()
    proto = parse(f"(float[{batch},8] x) => ({name}) {{ {body.replace(';', ' ')} }}", **WEIGHTS)
    inputs = {"x": normal(rows, 8)}
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    (output,) = onnxruntime.InferenceSession(proto.SerializeToString(), options).run(None, inputs)
    return choose_reader(load_model(proto), inputs, {name: output})


@pytest.mark.parametrize(
    ("body", "rows"),
    [
        ("output = Gemm(x, w, b)", 1),
        ("p = MatMul(x, w); q = Add(b, p); r = Mul(q, s); fc = Cast<to=10>(r)", 2),
        ("h = MatMul(x, hidden); r = Relu(h); fc = Gemm(r, w)", 64),
        ("d = DequantizeLinear(bytes, s); p = MatMul(x, d); q = QuantizeLinear(p, s); fc = DequantizeLinear(q, s)", 1),
        ("q, k, z = DynamicQuantizeLinear(x); p = MatMulInteger(q, bytes, z); c = Cast<to=1>(p); fc = Mul(c, k)", 1),
        ("i = Reshape(x, image); fc = Conv(i, kernel)", 1),
        ("i = Reshape(x, image); c = Conv(i, kernel); r = Relu(c); pool = GlobalAveragePool(r)", 1),
        ("output_0 = Neg(x)", 2),
    ],
)
def test_what_is_guessed_to_be_a_classifier(body, rows):
    assert reader(body, rows).guessed


@pytest.mark.parametrize(
    ("body", "rows"),
    [
        ("embedding = Gemm(x, w, b)", 1),
        ("features = Gemm(x, w, b)", 1),
        ("project = Gemm(x, w, b)", 4),
        ("output = MatMul(x, w)", 64),
        ("h = MatMul(x, hidden); output = MatMul(h, w)", 256),
        ("h = MatMul(x, hidden); r = Relu(h); output = MatMul(r, hidden)", 256),
        ("p = MatMul(x, w); n = Neg(p); mul_4_out = Mul(n, s)", 1),
        ("y = MatMul(x, w4)", 1),
        ("p = MatMul(x, w); output = Sigmoid(p)", 1),
        ("p = MatMul(x, w); output = LpNormalization(p)", 1),
        ("t = Transpose(x); y = MatMul(x, t)", 3),
        ("output = Neg(x)", 64),
        ("y = Neg(x)", 1),
    ],
)
def test_what_is_not(body, rows):
    assert reader(body, rows) is None


def test_a_fixed_matrix_of_many_rows_is_no_batch():
    assert reader("h = MatMul(x, hidden); r = Relu(h); y = MatMul(r, w)", 256, batch=256) is None


@pytest.mark.parametrize(("name", "third", "changed"), [("output", 2, False), ("output", 0, True), ("logits", 2, True)])
def test_a_plateau_on_the_reference_changes_only_a_known_classifier(compared, name, third, changed):
    outcome = compared({name: f32([[2, 2, third, 0, 0]])}, {name: f32([[2, 2.0001, third, 0, 0]])})
    assert (outcome.changed, "guess" in outcome.report.assumed) == (changed, name == "output")


@pytest.mark.parametrize(("runner_up", "close"), [(2.001, True), (5, False)])
def test_a_changed_top_class_is_a_flip(compared, runner_up, close):
    (flip,) = compared({"output": f32([[2, 1.999, 0]])}, {"output": f32([[2, runner_up, 0]])}).flips
    assert (flip.node, flip.element, flip.close, flip.changed_results) == ("top-1", [0, 0], close, True)


def test_a_top_class_that_changes_within_the_gate_fails_the_comparison():
    def model(body):
        return parse(f"(float[1,3] x) => (float[1,3] output) {{ {body} }}", w=np.eye(3, dtype=f32))

    twin = model("h = Cast<to=10>(x) f = Cast<to=1>(h) output = MatMul(f, w)")
    inputs = {"x": f32([[2.0001, 2.0002, 0]])}
    report = onnxval.compare(model("output = MatMul(x, w)"), ["cpu"], inputs=inputs, against=twin)
    (found,) = report.comparisons
    assert (found.verdict, found.detections.format, found.detections.relabelled) == ("flip", "top1", 1)
