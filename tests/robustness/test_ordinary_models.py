"""The shapes that real exports take, each on every provider that needs no GPU."""

import time

import ml_dtypes
import numpy as np
import onnx
import onnx_ir as ir
import pytest
from onnx import TensorProto, helper

import onnxval
from graphs import normal, parse
from onnxval.load.model import load_model
from onnxval.load.recording import RecordingWriter

PROVIDERS = ["cpu", "triton", "reference"]
# That ONNX Runtime 1.30 accepts.
NEWEST_OPSET = 26
X = {"x": normal(2, 8)}
IO = "(float[2,8] x) => (float[2,8] y)"
FUNCTIONS = """
<domain: "local", opset_import: ["": 18, "local": 1]>
Outer <slope> (a) => (b) { t = local.Inner <alpha: float = @slope> (a)  b = local.Inner(t) }
<domain: "local", opset_import: ["": 18]>
Inner <alpha: float = 0.5> (a, limit) => (b) { t = LeakyRelu <alpha: float = @alpha> (a)  b = Clip(t, limit) }
"""
LOOP_FUNCTION = """
<domain: "local", opset_import: ["": 18]>
Repeat (a) => (b) {
    n = Constant <value = int64 {3}> ()
    yes = Constant <value = bool {1}> ()
    b = Loop(n, yes, a) <body = body (int64 i, bool go, float[2,8] x) => (bool more, float[2,8] next) {
        more = Identity(go)  next = Add(x, a)
    }>
}
"""


def listing_weights_as_inputs(ir_version):
    model = parse("(float[2,8] x, float[8,8] w) => (float[2,8] y) { t = MatMul(x, w)  y = Tanh(t) }", 9, w=normal(8, 8))
    model.ir_version = ir_version
    return model


def with_sparse_weights():
    model = parse(IO + "{ y = Add(x, w) }")
    values = onnx.numpy_helper.from_array(np.float32([1, 2]), "w")
    indices = onnx.numpy_helper.from_array(np.int64([1, 5]))
    model.graph.sparse_initializer.append(helper.make_sparse_tensor(values, indices, [8]))
    return model


def with_class_map():
    node = helper.make_node("ZipMap", ["p"], ["y"], domain="ai.onnx.ml", classlabels_int64s=range(8))
    model = parse("(float[2,8] x) => (seq(map(int64, float)) y) { p = Abs(x) }")
    model.graph.node.append(node)
    model.opset_import.append(helper.make_opsetid("ai.onnx.ml", 1))
    return model


def with_int4_weights():
    weights = np.arange(-8, 8).reshape(2, 8).astype(ml_dtypes.int4)
    return parse(IO + "{ d = DequantizeLinear(w, s)  y = Mul(x, d) }", 21, w=weights, s=np.float32(0.5))


def unsorted():
    return parse(IO + "{ y = Tanh(t)  t = Exp(x) }")


ORDINARY = {
    "weights as inputs, IR 3": (listing_weights_as_inputs(3), X),
    "weights as inputs": (listing_weights_as_inputs(10), X),
    "output is an input": (parse("(float[2,8] x) => (float[2,8] x, float[2,8] y) { y = Tanh(x) }"), X),
    "output is a weight": (parse("(float[2,8] x) => (float[3] w, float[2,8] y) { y = Tanh(x) }", w=normal(3)), X),
    "output is a constant": (
        parse("(float[2,8] x) => (float c, float[2,8] y) { c = Constant <value_float = 2.0> ()  y = Tanh(x) }"),
        X,
    ),
    "output read again": (parse("(float[2,8] x) => (float[2,8] t, float[2,8] y) { t = Exp(x)  y = Tanh(t) }"), X),
    "unused node and input": (parse("(float[2,8] x, float z) => (float[2,8] y) { u = Exp(x)  y = Tanh(x) }"), None),
    "no inputs": (parse("() => (float[3] y) { y = Tanh(w) }", w=normal(3)), None),
    "unsorted": (unsorted(), X),
    "omitted input": (parse(IO + '{ t = Exp(x)  y = Clip(t, "", top) }', top=np.float32(2)), X),
    "omitted output": (
        parse('(float[2,8] x) => (float[2,8] y, float[2,1] r) { y, "", r = LayerNormalization(x, g) }', g=normal(8)),
        X,
    ),
    "scalars": (parse("(float x) => (float y) { t = Exp(x)  y = Tanh(t) }"), {"x": np.float32(0.3)}),
    "empty": (parse("(float[N,8] x) => (float[N,8] y) { t = Exp(x)  y = Tanh(t) }"), {"x": normal(0, 8)}),
    "bool": (parse("(float[8] x, bool[8] m) => (bool[8] y) { t = Exp(x)  g = Less(x, t)  y = Xor(g, m) }"), None),
    "bfloat16": (
        parse("(bfloat16[8] x) => (bfloat16[8] y) { f = Cast <to = 1> (x)  t = Abs(f)  y = Cast <to = 16> (t) }"),
        None,
    ),
    "float16": (parse("(float16[8] x) => (float16[8] y) { y = Tanh(x) }"), None),
    "float64": (parse("(double[8] x) => (double[8] y) { t = Exp(x)  y = Tanh(t) }"), None),
    "strings": (
        parse("(string[2] s, float[2] x) => (string[4] y, float[2] z) { y = Concat <axis = 0> (s, s)  z = Exp(x) }"),
        {"s": np.array(["café", ""]), "x": normal(2)},
    ),
    "float8": (
        parse("(float[2,8] x) => (float8e4m3fn[2,8] q, float[2,8] y) { q = Cast <to = 17> (x)  y = Exp(x) }", 21),
        X,
    ),
    "int4": (with_int4_weights(), X),
    "sequence out": (parse("(float[2,8] x) => (seq(float[1,8]) y) { t = Exp(x)  y = SplitToSequence(t) }"), X),
    "sequence in": (
        parse("(seq(float[N]) s) => (float[M] y) { t = ConcatFromSequence <axis = 0> (s)  y = Exp(t) }"),
        {"s": [normal(2), normal(3)]},
    ),
    "sequence beside bfloat16": (
        parse("(float[2,8] x) => (seq(float[1,8]) s, bfloat16[2,8] y) { s = SplitToSequence(x) y = Cast <to=16> (x) }"),
        X,
    ),
    "optional": (parse("(optional(float[2,8]) x) => (float[2,8] y) { t = OptionalGetElement(x)  y = Exp(t) }"), X),
    "unknown dimensions": (parse("(float[-1,?,N] x) => (float[?,?,?] y) { y = Tanh(x) }"), None),
    "unknown rank": (parse("(float[] x) => (float[] y) { y = Tanh(x) }"), X),
    "sparse weights": (with_sparse_weights(), X),
    "nested functions": (parse(IO + "{ t = local.Outer <slope = 0.1> (x)  y = local.Outer(t) }" + FUNCTIONS), X),
    "loop in a function": (parse(IO + "{ t = local.Repeat(x)  y = local.Repeat(t) }" + LOOP_FUNCTION), X),
}
# onnx.reference has no kernel for these.
BEYOND_REFERENCE = {
    "maps": (with_class_map(), X),
    "contrib": (parse(IO + "{ t = com.microsoft.Gelu(x)  u = com.microsoft.FastGelu(t)  y = Tanh(u) }"), X),
}


def assert_agreement(report):
    for comparison in report.comparisons:
        assert comparison.verdict in ("identical", "rounding"), (
            comparison.candidate,
            comparison.summary,
            comparison.failure,
        )
        assert not comparison.notes and all("has no definition of" in each for each in comparison.not_inspected)


@pytest.mark.parametrize("name", ORDINARY)
def test_ordinary_models_agree(name):
    model, inputs = ORDINARY[name]
    assert_agreement(onnxval.compare(model, PROVIDERS, inputs))


@pytest.mark.parametrize("opset", range(7, NEWEST_OPSET + 1))
def test_every_opset(opset):
    """Softmax, for one, means something else before opset 13."""
    text = "(float[1,2,6,6] x) => (float[1,2,4,4] y) { c = Conv(x, w)  r = Relu(c)  s = Softmax(r)  y = Add(s, c) }"
    assert_agreement(onnxval.compare(parse(text, opset, w=normal(2, 2, 3, 3)), "cpu,triton"))


@pytest.mark.parametrize("name", BEYOND_REFERENCE)
def test_a_provider_without_the_kernel_says_so_and_the_others_agree(name):
    model, inputs = BEYOND_REFERENCE[name]
    triton, reference = onnxval.compare(model, PROVIDERS, inputs).comparisons
    assert triton.verdict in ("identical", "rounding"), triton.failure
    assert (reference.verdict, reference.failure.kind) == ("error", "unsupported")


@pytest.mark.parametrize("name", [*ORDINARY, *BEYOND_REFERENCE])
def test_ordinary_models_survive_a_recording_made_node_by_node(name, tmp_path):
    model, inputs = (ORDINARY | BEYOND_REFERENCE)[name]
    onnxval.record(model, "cpu", tmp_path / "run", inputs, memory=1)
    report = onnxval.compare(model, ["cpu", f"recorded:{tmp_path / 'run'}"])
    assert report.verdict == "identical", report.comparisons[0].failure


@pytest.mark.parametrize(
    ("declared", "value", "changed"),
    [
        ("string[2]", np.array(["café", "a"], object), np.array(["cafe", "a"], object)),
        ("bool[999]", np.arange(999) > 0, np.arange(999) > 1),
        ("float8e4m3fn[999]", *(np.r_[first, [448] * 998].astype(ml_dtypes.float8_e4m3fn) for first in (1, 2))),
        ("int4[999]", *(np.r_[first, [7] * 998].astype(ml_dtypes.int4) for first in (1, 2))),
        ("seq(float[2])", [normal(2)], [normal(2), normal(2)]),
        ("seq(float[2])", [normal(2)], [normal(2, seed=1)]),
        ("seq(map(int64, float))", [{0: 0.25, 1: 0.75}], [{0: 0.75, 1: 0.25}]),
        ("seq(map(int64, float))", [{0: 0.25}], [{1: 0.25}]),
    ],
)
def test_one_changed_element_of_an_unusual_output_fails(tmp_path, declared, value, changed):
    model = load_model(parse(f"() => ({declared} y) {{ y = local.Opaque() }}"))
    for name, output in (("first", value), ("same", value), ("other", changed)):
        with RecordingWriter(tmp_path / name, model, name, {}) as writer:
            writer.begin_sample("a", {})
            writer.end_sample({"y": output}, {})
    report = onnxval.compare(model, [f"recorded:{tmp_path / name}" for name in ("first", "same", "other")])
    assert [comparison.verdict for comparison in report.comparisons] == ["identical", "drift"]


def test_a_recording_that_lacks_an_output_says_which(tmp_path):
    model = load_model(parse("(float[2] x) => (float[2] y, float[2] z) { y = Neg(x)  z = Abs(x) }"))
    with RecordingWriter(tmp_path / "run", model, "npu", {}) as writer:
        writer.begin_sample("a", {"x": normal(2)})
        writer.end_sample({"y": -normal(2)}, {})
    with pytest.raises(onnxval.InputError, match="lacks the output 'z'"):
        onnxval.compare(model, ["cpu", f"recorded:{tmp_path / 'run'}"])


@pytest.mark.parametrize("named", [True, False])
def test_external_data_in_a_read_only_folder_with_spaces_and_accents(tmp_path, named):
    model = parse("(float[2,64] x) => (float[2,64] y) { t = MatMul(x, w)  u = MatMul(t, c)  y = Add(u, b) }")
    model.graph.initializer.extend(
        onnx.numpy_helper.from_array(normal(*shape), name) for name, shape in (("w", (64, 64)), ("b", (64,)))
    )
    constant = helper.make_tensor("c", TensorProto.FLOAT, (64, 64), normal(64, 64, seed=1).tobytes(), raw=True)
    model.graph.node.insert(0, helper.make_node("Constant", [], ["c"], value=constant))
    for index, node in enumerate(model.graph.node):
        node.name = f"n{index}" * named
    folder = tmp_path / "mes modèles"
    folder.mkdir()
    path = folder / "détecteur 1.onnx"
    onnx.save(model, path, save_as_external_data=True, location="poids é", size_threshold=0, convert_attribute=True)
    folder.chmod(0o555)
    assert_agreement(onnxval.compare(path, [*PROVIDERS, "cpu:opt=none"]))
    assert len(list(folder.iterdir())) == 2


@pytest.mark.parametrize("kernels", [None, {"Add": lambda a, b: a + b}])
def test_providers_do_not_load_an_external_weight_at_once(tmp_path, monkeypatch, kernels):
    load = ir.ExternalTensor._load

    def slowly(tensor):
        time.sleep(0.5)
        load(tensor)

    monkeypatch.setattr(ir.ExternalTensor, "_load", slowly)
    model = parse("(float[64] x) => (float[64] y) { y = Add(x, b) }", b=normal(64))
    onnx.save(model, tmp_path / "m.onnx", save_as_external_data=True, size_threshold=0)
    for _ in range(2):  # The second time, the workers have started and so are in step.
        assert_agreement(onnxval.compare(tmp_path / "m.onnx", "cpu,cpu:opt=none,triton", kernels=kernels))


@pytest.mark.parametrize(
    ("array", "note"),
    [
        (normal(2, 8, dtype=np.float64), "float64"),
        (np.asfortranarray(normal(2, 8)), ""),
        (normal(2, 8).astype(">f4"), ""),
    ],
)
def test_arrays_as_people_save_them(tmp_path, array, note):
    np.savez(tmp_path / "in.npz", array)
    model = parse(IO + "{ y = Neg(x) }")
    onnxval.record(model, "cpu", tmp_path / "run", X)
    providers = [" CPUExecutionProvider", "Triton ", f"recorded:{tmp_path / 'run'}"]
    report = onnxval.compare(model, providers, tmp_path / "in.npz")
    assert report.verdict == "identical"
    assert note in " ".join(report.notes)


@pytest.mark.parametrize("shape", [(1, 8, 1, 1), (1, 8, 8, 8), (8, 1, 1)])
def test_a_quantized_bias_between_channels_last_convolutions_is_not_blamed(shape):
    """As in PP-OCR quantized as QDQ. Without experiments, as for a recording, nothing else can clear it."""
    text = """(float[1,8,8,8] x) => (float[1,8,8,8] y) {
        xq = QuantizeLinear(x, s, z)  xd = DequantizeLinear(xq, s, z)  wd = DequantizeLinear(w, s, z)
        c = Conv(xd, wd)  cq = QuantizeLinear(c, s, z)  cd = DequantizeLinear(cq, s, z)
        bd = DequantizeLinear(b, s, z)  a = Add(cd, bd)  e = Erf(a)
        eq = QuantizeLinear(e, s, z)  ed = DequantizeLinear(eq, s, z)  vd = DequantizeLinear(v, s, z)
        d = Conv(ed, vd)  dq = QuantizeLinear(d, s, z)  y = DequantizeLinear(dq, s, z)
    }"""
    shapes = {"w": (8, 8, 1, 1), "v": (8, 8, 1, 1), "b": shape}
    levels = {name: (9 * normal(*shapes[name], seed=seed)).astype(np.int8) for seed, name in enumerate(shapes)}
    model = parse(text, s=np.float32(0.05), z=np.int8(0), **levels)
    (found,) = onnxval.compare(model, "cpu:opt=none,cpu", explain=False).comparisons
    assert (found.faults, found.failure) == ([], None)


def test_a_large_model_in_memory_may_have_a_long_list_of_sizes(monkeypatch):
    """The copy that a worker gets, and ORT's optimized one, have external weights."""
    monkeypatch.setattr("onnxval.workers.remote._LARGEST_EMBEDDED", 0)
    parts = ", ".join(f"part{index}" for index in range(200))
    text = f"(float[1,50] x) => (float[1,2] part7) {{ wide = MatMul(x, w)  {parts} = Split<axis=1>(wide, sizes) }}"
    model = parse(text, w=normal(50, 400), sizes=np.int64([2] * 200))
    found = onnxval.compare(model, "cpu:opt=none,cpu", {"x": normal(1, 50)}).comparisons[0]
    assert (found.verdict, found.notes) == ("identical", [])


def test_the_sizes_of_a_resize_may_come_from_a_float_input():
    text = """(float[2] wanted, float[1,1,8,8] x) => (float[1,1,H,W] y) {
        whole = Cast<to=7>(wanted)
        sizes = Concat<axis=0>(ones, whole)
        y = Resize<mode="linear">(x, , , sizes)
    }"""
    inputs = {"wanted": np.float32([4, 5]), "x": normal(1, 1, 8, 8)}
    found = onnxval.compare(parse(text, ones=np.int64([1, 1])), "cpu:opt=none,cpu", inputs).comparisons[0]
    assert (found.verdict, found.notes, found.not_inspected) == ("identical", [], [])
