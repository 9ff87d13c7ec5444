"""What `compare --against` says of a float16 or int8 twin."""

import numpy as np
import pytest
import torch

import onnxval
from converted import FEATURES, half, head, normalised, pictures, quantized
from graphs import normal, parse
from onnxval.arithmetic import Arithmetic
from onnxval.load.model import load_model
from onnxval.numerics.damage import in_float16
from onnxval.runtimes import parse_provider
from onnxval.runtimes.base import Workaround
from onnxval.views.rows import comparison_rows
from scripted import Scripted, as_tf32, gain


def against(model, twin, inputs, provider="cpu", **options):
    providers = [provider] if isinstance(provider, str) else provider
    return onnxval.compare(model, providers, inputs, against=twin, **options).comparisons[0]


def test_an_overflow_that_float32_hides_is_inconclusive_and_shows_in_true_float16():
    model, inputs = normalised(), pictures(250)
    hidden = against(model, half(model, keep_io_types=True), inputs)
    assert hidden.verdict == "inconclusive"
    assert [node.name for node in hidden.nodes if node.beyond_float16] == ["square", "variance"]
    assert "square" in hidden.summary and "cpu:float16=true" in hidden.notes[0]
    true = against(model, half(model, keep_io_types=True), inputs, "cpu:float16=true")
    blamed = true.first_divergent
    assert (true.verdict, blamed.cause, blamed.node, blamed.damage) == ("drift", "overflow", "square", "overflowed")
    assert true.repair.startswith("onnxval repair MODEL --against AGAINST --inputs INPUTS --providers cpu:float16=true")


def test_a_hidden_underflow_is_inconclusive_too():
    found = against(normalised(), half(normalised()), pictures(2e-5))
    assert (found.verdict, next(node.name for node in found.nodes if node.beyond_float16)) == ("inconclusive", "square")


def test_a_mean_whose_float16_sum_overflows_is_an_overflow_where_the_runtime_sums_so():
    class HalfSums(Scripted):
        def reduced_arithmetic(self, quantized, halves):
            return [Arithmetic(low_precision=True)] * halves

    model, inputs = parse("(float[16] x) => (float[1] y) { [mean] y = ReduceMean(x) }"), {"x": np.full(16, 5e3, "f4")}
    overflowing = {"y": lambda value, call: value * (torch.inf if value.dtype == torch.float16 else 1)}
    found = against(model, half(model), inputs, [HalfSums(changes=overflowing)])
    assert (found.verdict, found.first_divergent.cause, found.first_divergent.node) == ("drift", "overflow", "mean")
    assert against(model, half(model), inputs, [Scripted(changes=overflowing)]).faults == ["mean"]


def test_true_float16_rounds_after_every_node():
    model = parse("(float16[64] x) => (float16[64] y) { a = Add(x, big)  y = Sub(a, big) }", big=np.float16(1024))
    x = normal(64, dtype=np.float16)
    with parse_provider("cpu:float16=true").load(load_model(model)) as session:
        np.testing.assert_array_equal(session.run({"x": x})["y"], (x + np.float16(1024)) - np.float16(1024))


@pytest.mark.parametrize(("constant", "limit"), [(32768, 1e4), (1e5, 65504)])
def test_a_clamped_constant_changed_the_model(constant, limit):
    model = parse("(float[64] x) => (float[64] y) { t = Tanh(x) [scale] y = Mul(t, gain) }", gain=np.float32(constant))
    found = against(model, half(model, max_finite_val=limit), {"x": normal(64)})
    assert (found.faults, found.first_divergent.cause) == (["scale"], "model")
    assert f"gain from {constant:g} to {limit:g}" in found.first_divergent.description


@pytest.mark.parametrize("masked", [-1e9, np.finfo(np.float32).min])
def test_a_clamped_mask_is_no_fault(masked):
    text = "(float[4,8] x) => (float[4,8] y) { a = Add(x, mask)  y = Softmax(a) }"
    model = parse(text, mask=np.array([0] * 3 + [masked] * 5, np.float32))
    assert against(model, half(model, max_finite_val=1e4), {"x": normal(4, 8)}).verdict == "precision"


def test_weights_that_folding_leaves_subnormal_are_no_fault():
    text = "(float[1,16,8,8] x) => (float[1,4,8,8] y) { c = Conv(x, w)  y = BatchNormalization(c, g, zero, zero, one) }"
    ones = np.ones(4, np.float32)
    model = parse(text, w=normal(4, 16, 1, 1) / 100, g=np.float32([1, 1, 1, 1e-4]), zero=0 * ones, one=ones)
    assert against(model, half(model), {"x": normal(1, 16, 8, 8) * 100}).verdict == "precision"


@pytest.mark.parametrize("form", ["QDQ", "QOperator"])
def test_scores_that_share_a_scale_with_pixels_are_named(tmp_path, form):
    found = against(head(), quantized(head(), tmp_path, FEATURES, form), FEATURES, detections="none")
    blamed = found.first_divergent
    assert (found.verdict, blamed.node, blamed.tensor, blamed.damage) == ("drift", "both", "both", "crushed")
    assert blamed.confirmed and "indices 4 to 6 of axis 1" in blamed.description


def test_a_clipped_input_is_blamed_on_its_quantizer(tmp_path):
    found = against(head(), quantized(head(), tmp_path, {"x": FEATURES["x"] / 255}), FEATURES, detections="none")
    blamed = found.first_divergent
    assert (blamed.node, blamed.tensor, blamed.damage) == ("x_QuantizeLinear", "x", "clipped")
    assert next(node.added_error for node in found.nodes if node.name == blamed.node) > 0.9


def test_a_large_error_that_does_not_reach_the_results_is_not_blamed(tmp_path):
    text = """(float[2,64] x) => (float[2,64] y) {
        [idle] uneven = Mul(x, rows)   [muted] little = Mul(uneven, tiny)
        [shift] shifted = Add(x, offset)   [back] z = Sub(shifted, offset)   [sum] y = Add(z, little)
    }"""
    model = parse(text, rows=np.float32([[1000], [1]]), tiny=np.float32(1e-7), offset=np.float32(60))
    inputs = {"x": normal(2, 64)}
    blamed = against(model, quantized(model, tmp_path, inputs), inputs).first_divergent
    assert (blamed.node, blamed.tensor, blamed.confirmed) == ("shift", "shifted", True)


def test_a_quantized_embedding_is_no_fault_unless_it_is_another(tmp_path):
    def embedding(table):
        return parse("(int64[6] ids) => (float[6,8] y) { [rows] e = Gather(table, ids)  y = Neg(e) }", table=table)

    table, inputs = normal(10, 8), {"ids": np.arange(6)}
    assert against(embedding(table), quantized(embedding(table), tmp_path), inputs).faults == []
    assert against(embedding(table), quantized(embedding(table[::-1]), tmp_path), inputs).faults == ["rows"]


def test_a_float16_twin_is_not_put_down_to_tf32():
    text = "(float[8,64] x) => (float[8,8] y) { a = MatMul(x, w)  y = Tanh(a) }"
    model = parse(text, w=np.round(normal(64, 8) * 8) / 64)
    twin = half(model, keep_io_types=True)
    found = against(model, twin, {"x": normal(8, 64)}, [Scripted(tf32={"a": as_tf32}), Scripted()])
    assert (found.verdict, found.first_divergent.cause, "TF32" in found.origin) == ("precision", "low-precision", False)


def test_a_known_weakness_leads_instead_of_an_optimizer():
    class Saturating(Scripted):
        def workarounds(self):
            return [Workaround(self.with_options({"disable": "Fuse"}), "avoids it", "{node} saturates.", self)]

    text = "(uint8[8] q) => (float[8] y) { x = DequantizeLinear(q, s)  [product] y = Mul(x, x) }"
    model, inputs = parse(text, s=np.float32(0.5)), {"q": np.arange(8, dtype=np.uint8)}
    report = onnxval.compare(model, [Scripted(), Saturating(fused={"y": gain(0.9)})], inputs)
    found = report.comparisons[0]
    assert (found.first_divergent.cause, found.first_divergent.optimizers) == ("kernel", [])
    assert dict(comparison_rows(report, found, 3))["why"] == "product saturates."


def test_an_older_opsets_behaviour_is_named_as_an_attribute():
    def resizing(inputs, opset):
        text = f'(float[1,1,3,4] x) => (float[1,1,6,8] y) {{ y = Resize<mode="linear">({inputs}) }}'
        return parse(text, opset, scales=np.float32([1, 1, 2, 2]))

    found = against(resizing("x, scales", 10), resizing("x, , scales", 13), {"x": normal(1, 1, 3, 4)})
    assert "coordinate_transformation_mode is half_pixel" in found.first_divergent.description


def test_attributes_stated_at_their_defaults_are_no_change():
    def conv(attributes, w):
        return parse(f"(float[1,3,8,8] x) => (float[1,4,6,6] y) {{ y = Conv{attributes}(x, w) }}", w=w)

    stated, w, inputs = (
        '<auto_pad="NOTSET", strides=[1,1], pads=[0,0,0,0]>',
        normal(4, 3, 3, 3),
        {"x": normal(1, 3, 8, 8)},
    )
    assert against(conv("", w), conv(stated, w * 1.1), inputs).first_divergent.description.startswith("its weight w")
    assert against(conv("", w), half(conv(stated, w)), inputs).verdict == "precision"


@pytest.mark.parametrize(
    ("size", "kind"), [(1e5, "overflowed"), (1, "rounded"), (1e-6, "subnormal"), (1e-9, "crushed")]
)
def test_what_float16_does_to_a_tensor(size, kind):
    assert in_float16("t", torch.from_numpy(normal(64)) * size).kind == kind


def test_a_hidden_tensor_with_only_a_few_steps_is_inconclusive():
    model = parse("(float[8] x) => (float[8] y) { [tiny] a = Mul(x, x)  y = Sqrt(a) }")
    found = against(model, half(model, keep_io_types=True), {"x": np.linspace(3e-4, 6e-4, 8, dtype=np.float32)})
    assert (found.verdict, [node.name for node in found.nodes if node.beyond_float16]) == ("inconclusive", ["tiny"])


def test_a_float16_input_is_not_laid_to_a_node_behind_it():
    model = parse("(float[64] x) => (float[64] y) { a = Sub(x, k)  b = Tanh(a)  y = Neg(b) }", k=np.float32(1000))
    found = against(model, half(model), {"x": normal(64) + 1000})
    assert (found.first_divergent.tensor, "keep_io_types" in found.origin) == ("x", True)


@pytest.mark.parametrize("uneven", ["x", "w"])
def test_dynamic_quantization_names_a_crushed_input_or_weight(tmp_path, uneven):
    arrays = {"x": normal(16, 16), "w": normal(16, 16, seed=1)}
    arrays[uneven][0, 0] = 5000
    arrays["w" if uneven == "x" else "x"][(0, slice(None)) if uneven == "x" else (slice(None), 0)] = 0
    model = parse("(float[16,16] x) => (float[16,16] y) { y = MatMul(x, w) }", w=arrays["w"])
    blamed = against(model, quantized(model, tmp_path), {"x": arrays["x"]}, detections="none").first_divergent
    assert (blamed.tensor, blamed.damage) == (uneven, "crushed")


def test_a_slight_fault_does_not_hide_what_the_conversion_ruined(tmp_path):
    faulty = Scripted(changes={"box_head_DequantizeLinear_Output": gain(1.001)})
    found = against(head(), quantized(head(), tmp_path, FEATURES), FEATURES, [faulty], detections="none")
    assert (found.verdict, "both is crushed" in found.origin, found.repair is not None) == ("fault", True, True)


@pytest.mark.parametrize("form", ["QDQ", "QOperator"])
def test_a_factor_that_the_quantizer_loses_is_not_called_rounding(tmp_path, form):
    text = "(float[4,8] x) => (float[4,8] y) { [dense] a = Gemm<alpha=0.5,beta=2.0>(x, w, b)  y = Relu(a) }"
    model, inputs = parse(text, w=normal(8, 8, seed=1), b=normal(8, seed=2)), {"x": normal(4, 8)}
    blamed = against(model, quantized(model, tmp_path, inputs, form), inputs, detections="none").first_divergent
    assert blamed.node == "dense" and "attribute beta" in blamed.description
