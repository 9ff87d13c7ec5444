"""`--against`: a changed weight is a fault of the model; casting, quantizing and re-exporting are not."""

import numpy as np
import onnx
import pytest
from onnxruntime import quantization
from onnxruntime.transformers.float16 import convert_float_to_float16

import onnxval
from converted import quantized as by_orts_quantizer
from graphs import normal, parse
from on_ort import int8_products_saturate
from onnxval.errors import ProviderError
from onnxval.numerics.device import judging_device
from reported import pad_maxpool_fusion, require_difference
from scripted import Scripted

NETWORK = """(float[1,3,16,16] x) => (float[1,8,8,8] y) {
    [conv1] a = Conv<pads=[1,1,1,1]>(x, w1, b1)
    [norm] n = BatchNormalization(a, gamma, beta, mean, variance)
    [relu1] b = Relu(n)
    [conv2] c = Conv<pads=[1,1,1,1]>(b, w2)
    [leaky] d = LeakyRelu<alpha=0.1>(c)
    [pool] e = MaxPool<kernel_shape=[2,2], strides=[2,2]>(d)
    [conv3] y = Conv(e, w3)
}"""
WEIGHTS = {
    "w1": normal(16, 3, 3, 3, seed=1) / 5,
    "b1": normal(16, seed=2),
    "gamma": normal(16, seed=3) / 4 + 1,
    "beta": normal(16, seed=4),
    "mean": normal(16, seed=5),
    "variance": np.abs(normal(16, seed=6)) + 0.5,
    "w2": normal(16, 16, 3, 3, seed=7) / 12,
    "w3": normal(8, 16, 1, 1, seed=8) / 4,
}
INPUTS = {"x": normal(1, 3, 16, 16)}


def network(text=NETWORK, **changes):
    return parse(text, **{name: value for name, value in (WEIGHTS | changes).items() if name in text})


def against(twin, provider="cpu", inputs=INPUTS):
    return onnxval.compare(network(), [provider], inputs, against=twin).comparisons[0]


def one_wrong(name):
    weights = WEIGHTS[name].copy()
    weights.flat[5] += 0.05
    return {name: weights}


def half(model, **options):
    return convert_float_to_float16(model, **options)


def test_a_copy_is_identical():
    assert against(network()).verdict == "identical"


@pytest.mark.parametrize("provider", ["cpu", "cpu:opt=none", "triton"])
@pytest.mark.parametrize(
    ("twin", "node"),
    [
        (network(**one_wrong("w2")), "conv2"),
        (network(**one_wrong("beta")), "norm"),
        (network(w1=WEIGHTS["w1"] * np.float32(1.0001)), "conv1"),
        (network(NETWORK.replace("alpha=0.1", "alpha=0.2")), "leaky"),
        (network(NETWORK.replace("MaxPool", "AveragePool")), "pool"),
        (half(network(**one_wrong("w2"))), "conv2"),
    ],
)
def test_a_changed_weight_or_attribute_is_a_fault_of_the_model(twin, node, provider):
    found = against(twin, provider)
    assert (found.verdict, found.faults, found.first_divergent.cause) == ("fault", [node], "model")


def test_two_changes_are_both_listed():
    assert against(network(**one_wrong("w1"), **one_wrong("w3"))).faults == ["conv1", "conv3"]


def test_an_equivalent_attribute_is_no_change():
    assert against(network(NETWORK.replace("pads=[1,1,1,1]", 'auto_pad="SAME_UPPER"'))).verdict == "identical"


def test_a_change_that_a_later_one_undoes_is_no_fault():
    assert against(network(w2=WEIGHTS["w2"] * 3, w3=WEIGHTS["w3"] / 3)).verdict == "rounding"


@pytest.mark.parametrize("kept_name", ["a", "n"])
@pytest.mark.parametrize("provider", ["cpu", "cpu:opt=none"])
def test_a_folded_normalisation_is_no_fault_under_either_name(kept_name, provider):
    gain = WEIGHTS["gamma"] / np.sqrt(WEIGHTS["variance"] + np.float32(1e-5))
    folded = {
        "w1": WEIGHTS["w1"] * gain[:, None, None, None],
        "b1": (WEIGHTS["b1"] - WEIGHTS["mean"]) * gain + WEIGHTS["beta"],
    }
    text = "\n".join(line for line in NETWORK.splitlines() if "[norm]" not in line)
    text = text.replace("] a =", f"] {kept_name} =").replace("Relu(n)", f"Relu({kept_name})")
    assert against(network(text, **folded), provider).verdict in ("identical", "rounding")


def reexported(model):
    """Every tensor takes the name of the next one."""
    names = [node.output[0] for node in model.graph.node][:-1]
    shifted = dict(zip(names, [*names[1:], "fresh"], strict=True))
    for node in model.graph.node:
        node.input[:] = [shifted.get(name, name) for name in node.input]
        node.output[:] = [shifted.get(name, name) for name in node.output]
    return model


def test_reused_names_do_not_mislead():
    assert against(reexported(network())).verdict == "identical"
    assert against(reexported(network(**one_wrong("w2")))).faults == ["conv2"]


@pytest.mark.parametrize("provider", ["cpu", "cpu:opt=none", "triton"])
@pytest.mark.parametrize("keep_io_types", [True, False])
def test_a_float16_twin_is_precision(provider, keep_io_types):
    found = against(half(network(), keep_io_types=keep_io_types), provider)
    assert (found.verdict, found.first_divergent.cause) == ("precision", "low-precision")
    assert found.contributors


def test_the_first_node_to_overflow_is_named():
    text = "(float[8] x) => (float[8] y) { [small] a = Abs(x) [big] b = Exp(a) [back] y = Log(b) }"
    inputs = {"x": np.linspace(1, 12, 8, dtype=np.float32)}
    found = onnxval.compare(parse(text), ["triton"], inputs, against=half(parse(text))).comparisons[0]
    assert (found.verdict, found.first_divergent.node, found.first_divergent.cause) == ("drift", "big", "overflow")


@pytest.mark.parametrize("form", ["QDQ", "QOperator"])
@pytest.mark.parametrize("activations", ["QUInt8", "QInt8"])
def test_a_quantized_twin_is_never_a_fault(tmp_path, form, activations):
    class Calibration(quantization.CalibrationDataReader):
        samples = iter([INPUTS])

        def get_next(self):
            return next(self.samples, None)

    onnx.save(network(), tmp_path / "float.onnx")
    options = {"quant_format": quantization.QuantFormat[form], "activation_type": quantization.QuantType[activations]}
    # With eight-bit weights, ORT really is wrong on some CPUs: see cases/test_saturation.py.
    options["reduce_range"] = int8_products_saturate()
    quantization.quantize_static(tmp_path / "float.onnx", tmp_path / "int8.onnx", Calibration(), **options)
    assert against(tmp_path / "int8.onnx", "cpu:opt=none").faults == []
    found = against(tmp_path / "int8.onnx")
    assert found.verdict in ("precision", "drift")
    assert (found.first_divergent.cause, len(found.contributors) > 1) == ("low-precision", True)
    across = onnxval.compare(tmp_path / "int8.onnx", ["cpu:opt=none", "cpu", "triton"], INPUTS)
    assert [comparison.faults for comparison in across.comparisons] == [[], []]


@pytest.mark.parametrize(("before", "after"), [("b", "g"), ("g", "b")])
@pytest.mark.parametrize(("factor", "faults"), [(1.001, ["added"]), (1 + 2**-23, [])])
def test_a_node_that_the_twin_adds_between_two_others_is_judged(factor, faults, before, after):
    text = NETWORK.replace("b = Relu(n)", f"{before} = Relu(n) [added] {after} = Mul({before}, factor)")
    twin = network(text.replace("(b, w2)", f"({after}, w2)"), factor=np.float32(factor))
    assert against(twin).faults == faults


def test_a_rewrite_that_tips_a_close_call_is_a_flip_though_the_reference_hides_its_tensor():
    text = """(float[1,1,2] x) => (int64[N,3] kept) {
        t = Abs(x)  SCORES  [nms] kept = NonMaxSuppression(boxes, s, most, half, half) }"""
    weights = {"boxes": np.float32([[[0, 0, 1, 1], [5, 5, 6, 6]]]), "most": [2], "half": np.float32([0.5])}
    model = parse(text.replace("SCORES", "s = Identity(t)"), **weights)
    twin = parse(text.replace("SCORES", "u = Add(t, one) s = Sub(u, one)"), one=np.float32(1), **weights)
    found = onnxval.compare(model, "cpu", {"x": np.float32([[[0.9, 0.5 + 2**-24]]])}, against=twin).comparisons[0]
    assert (found.verdict, found.first_divergent.node) == ("flip", "nms")


def test_an_added_node_is_judged_though_the_optimizer_fuses_it_away():
    text = "(float[4,8] x) => (float[4,8] y) { PRODUCT b = Add(a, bias) y = Relu(b) }"
    weights = {"w": normal(8, 8, seed=1), "bias": normal(8, seed=2)}
    model = parse(text.replace("PRODUCT", "a = MatMul(x, w)"), **weights)
    twin = parse(text.replace("PRODUCT", "p = MatMul(x, w) [added] a = Mul(p, k)"), k=np.float32(1.002), **weights)
    assert "added" in onnxval.compare(model, "cpu", {"x": normal(4, 8)}, against=twin).comparisons[0].faults


@pytest.mark.parametrize(("options", "spared"), [({}, True), ({"inspect": 1}, False), ({"strict": True}, False)])
def test_a_short_run_judges_only_the_twin_whose_weight_is_wrong_and_says_so(options, spared):
    (found,) = onnxval.compare(network(), "cpu", INPUTS, against=network(**one_wrong("w2")), **options).comparisons
    spared &= judging_device() == "cpu"
    assert (found.verdict, found.faults, found.first_divergent.cause) == ("fault", ["conv2"], "model")
    assert found.coverage.judged == found.coverage.nodes
    assert any("of the reference model" in line for line in found.not_inspected) == spared


@pytest.mark.skipif(judging_device() != "cpu", reason="with a GPU, both models are audited")
@pytest.mark.parametrize(("failing", "kind"), [(None, None), (0, "error"), (1, "error"), (0, "retap"), (1, "retap")])
def test_one_tap_serves_the_twins_audit_and_its_trace_unless_a_tap_fails(failing, kind):
    tapped = []

    def refuses(action, runtime, model):
        if action == "tap":
            tapped.append(model)
            if len(tapped) - 1 == failing:
                raise ProviderError("no tensors this time", kind)

    twin, runtime = network(**one_wrong("w2")), Scripted(refuses=refuses)
    (found,) = onnxval.compare(network(), [runtime], INPUTS, against=twin).comparisons
    assert (found.verdict, found.faults, found.coverage.judged) == ("fault", ["conv2"], found.coverage.nodes)
    assert (len(tapped) == 2) == (failing is None)


def test_a_changed_weight_without_effect_spares_no_audit():
    dead = WEIGHTS["beta"].copy()
    dead[0] = -1e3
    twin = network(beta=dead, w2=WEIGHTS["w2"] + np.float32([1] + [0] * 15)[:, None, None])
    (found,) = onnxval.compare(network(beta=dead), "cpu", INPUTS, against=twin).comparisons
    assert (found.verdict, found.not_inspected) == ("identical", [])


CLASSIFIER = """(float[1,3,16,16] x) => (float[1,8] y) {
    [conv] a = Conv<strides=[8,8]>(x, w1, b1)
    [relu] b = Relu(a)
    [flat] c = Flatten(b)
    [dense] y = Gemm<transB=1>(c, w)
}"""


def classifier(wrong=None):
    weights = {"w1": WEIGHTS["w1"].copy(), "b1": WEIGHTS["b1"].copy(), "w": normal(8, 64, seed=9) / 8}
    if wrong:
        weights[wrong][2] *= -1
    return parse(CLASSIFIER, **weights)


@pytest.mark.parametrize(("wrong", "node"), [(None, None), ("w1", "conv"), ("b1", "conv"), ("w", "dense")])
@pytest.mark.parametrize(
    "options",
    [{"inputs": INPUTS, "form": form, "per_channel": each} for form in ("QDQ", "QOperator") for each in (False, True)]
    + [{}],
)
def test_a_wrong_weight_is_found_however_the_quantizer_rewrote_its_node(tmp_path, options, wrong, node):
    twin = by_orts_quantizer(classifier(wrong), tmp_path, reduce_range=True, **options)
    (found,) = onnxval.compare(classifier(), "cpu", INPUTS, against=twin, explain=False).comparisons
    # The dynamic quantizer adds a convolution's bias in a node of its own.
    node = "a" if wrong == "b1" and not options else node
    assert [name.partition("_")[0] for name in found.faults] == [node] * bool(wrong)
    assert not wrong or f"its weight {wrong} differs" in found.first_divergent.description


@pytest.mark.parametrize("form", ["QDQ", "QOperator"])
def test_a_weight_that_kept_its_name_through_folding_and_quantizing_is_no_fault(tmp_path, form):
    gain = WEIGHTS["gamma"] / np.sqrt(WEIGHTS["variance"] + 1e-5)
    weights = {"w1": WEIGHTS["w1"] * gain[:, None, None, None], "b1": (WEIGHTS["b1"] - WEIGHTS["mean"]) * gain}
    weights["b1"] += WEIGHTS["beta"]
    text = NETWORK.replace("[norm] n = BatchNormalization(a, gamma, beta, mean, variance)", "").replace(" a =", " n =")
    found = against(by_orts_quantizer(network(text, **weights), tmp_path, INPUTS, form))
    assert found.faults == [] and "b1 is" not in found.first_divergent.description


def test_another_calibration_is_no_fault_but_a_scale_that_is_not_undone_is(tmp_path):
    first, second = (by_orts_quantizer(classifier(), tmp_path, {"x": INPUTS["x"] * gain}) for gain in (1, 1.25))
    assert onnxval.compare(first, "cpu", INPUTS, against=second).comparisons[0].faults == []
    second.graph.initializer.append(onnx.numpy_helper.from_array(np.float32(0.05), "other"))
    next(node for node in second.graph.node if node.name == "x_DequantizeLinear").input[1] = "other"
    assert "x_DequantizeLinear" in onnxval.compare(first, "cpu", INPUTS, against=second).comparisons[0].faults


@pytest.mark.parametrize(("last", "faults"), [("Softmax(a)", []), ("Add(a, large)", ["shift"])])
def test_a_changed_bias_is_no_fault_if_it_cancels_but_is_if_it_only_drowns(last, faults):
    text = f"(float[4,8] x) => (float[4,8] y) {{ [shift] a = Add(x, bias)  y = {last} }}"
    model, twin = (parse(text, bias=np.full(8, each, np.float32), large=np.float32(1e6)) for each in (1, 2))
    assert onnxval.compare(model, "cpu", {"x": normal(4, 8)}, against=twin).comparisons[0].faults == faults


def test_inspected_samples_each_show_their_own_wrong_weight():
    text = "(int64[1] i) => (float[1,4] y) { [first] a = Gather(e, i) [second] b = Gather(f, i)  y = Add(a, b) }"
    table = normal(3, 4)
    twin = parse(text, e=table * np.float32([[2], [1], [1]]), f=table * np.float32([[1], [1], [2]]))
    samples = [{"i": np.int64([row])} for row in range(3)]
    (found,) = onnxval.compare(parse(text, e=table, f=table), "cpu", samples, against=twin, inspect="all").comparisons
    assert found.faults == ["first", "second"]


def test_a_changed_weight_does_not_take_the_blame_for_a_fault_in_the_first_model():
    require_difference("cpu:opt=none,cpu", *pad_maxpool_fusion())
    text = """(float[1,3,8,8] x) => (float[1,3,8,8] y) {
        [pad] a = Pad(x, pads)  BETWEEN  [pool] c = MaxPool<kernel_shape=[3,3]>(b)  [scale] y = Mul(c, k) }"""
    pads = np.int64([0, 0, 1, 1, 0, 0, 1, 1])
    model = parse(text.replace("BETWEEN", "").replace("(b)", "(a)"), pads=pads, k=np.float32(1))
    twin = parse(text.replace("BETWEEN", "b = Max(a, a)"), pads=pads, k=np.float32(1.05))
    (found,) = onnxval.compare(model, "cpu", {"x": normal(1, 3, 8, 8) - 4}, against=twin).comparisons
    assert {"pool", "scale"} <= set(found.faults)


def test_a_softmax_that_is_only_saturated_cancels_nothing():
    text = "(float[1,3] x) => (float[1,3] y) { [shift] a = Add(x, bias)  y = Softmax(a) }"
    model, twin = (parse(text, bias=np.float32([each, 0, 0])) for each in (0, 2))
    (found,) = onnxval.compare(model, "cpu", {"x": np.float32([[-18, 0, 0]])}, against=twin).comparisons
    assert found.faults == ["shift"]


PRODUCTS = "(float[4,8] x) => (float[4,8] y) { [first] a = MatMul(x, p)  [second] y = MatMul(a, q) }"
SQUARES = {"p": normal(8, 8, seed=1), "q": normal(8, 8, seed=2)}


@pytest.mark.parametrize(
    ("twin", "faults"),
    [
        (parse(PRODUCTS, p=SQUARES["p"].T, q=SQUARES["q"]), ["first_quant"]),
        (parse(PRODUCTS.replace("x, p", "x, q").replace("a, q", "a, p"), p=SQUARES["q"], q=SQUARES["p"]), []),
    ],
)
def test_a_transposed_integer_weight_is_a_fault_and_exchanged_names_are_none(tmp_path, twin, faults):
    twin = by_orts_quantizer(twin, tmp_path)
    found = onnxval.compare(parse(PRODUCTS, **SQUARES), "cpu", {"x": normal(4, 8)}, against=twin, explain=False)
    assert found.comparisons[0].faults == faults


def test_a_wrong_integer_weight_stays_a_fault_where_the_noise_fades(tmp_path):
    text = """(float[4,8] x) => (float[4,8] y) {
        [first] a = MatMul(x, p)  b = Add(a, large)  [second] y = MatMul(b, q) }"""
    model, twin = (parse(text, p=SQUARES["p"] * gain, q=SQUARES["q"], large=np.float32(200)) for gain in (1, 2))
    inputs = {"x": normal(4, 8)}
    twin = by_orts_quantizer(twin, tmp_path, inputs, "QOperator")
    assert onnxval.compare(model, "cpu", inputs, against=twin, explain=False).comparisons[0].faults == ["first_quant"]


@pytest.mark.parametrize(("gain", "faults"), [(1, []), (2, ["rows"])])
def test_an_embedding_that_an_integer_operator_reads(tmp_path, gain, faults):
    text = "(int64[4] i) => (float[4,8] y) { [rows] a = Gather(p, i)  y = MatMul(a, q) }"
    inputs = {"i": np.arange(4)}
    twin = by_orts_quantizer(parse(text, p=SQUARES["p"] * gain, q=SQUARES["q"]), tmp_path, inputs, "QOperator")
    (found,) = onnxval.compare(parse(text, **SQUARES), "cpu", inputs, against=twin, explain=False).comparisons
    assert found.faults == faults
