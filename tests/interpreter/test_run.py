import subprocess
import sys
import weakref

import ml_dtypes
import numpy as np
import onnx
import onnxruntime as ort
import pytest
import torch
from ops.semantics.nodes import i64, make_node

from graphs import normal, parse
from onnxval.errors import InputError, ProviderError
from onnxval.interpreter.replay import replay
from onnxval.interpreter.run import Interpreter
from onnxval.load.model import load_model
from onnxval.numerics.convert import to_numpy, to_torch
from onnxval.ops import OPERATORS, Op, Table, Unsupported


def run_like_ort(proto, device, **inputs):
    interpreter = Interpreter(load_model(proto), device)
    expected = ort.InferenceSession(proto.SerializeToString(), providers=["CPUExecutionProvider"]).run(None, inputs)
    for actual, wanted in zip(interpreter.run(inputs).values(), expected, strict=True):
        np.testing.assert_allclose(actual, wanted, rtol=1e-6, strict=True)
    return interpreter


def test_layers_are_tried_in_order_and_ort_comes_last(device):
    def negate_vectors(x):
        if x.ndim != 1:
            raise Unsupported("not a vector")
        return -x

    proto = parse("(float[2,3] x) => (float[N] y) { a = Neg(x) b = Unique(a) y = Neg(b) }")
    interpreter = Interpreter(
        load_model(proto), device, [("mine", Table([Op("Neg", negate_vectors)])), ("torch", OPERATORS)]
    )
    x = normal(2, 3)
    np.testing.assert_array_equal(interpreter.run({"x": x})["y"], -np.unique(-x))
    assert interpreter.ran_on == {"Neg_0": "torch", "Unique_1": "cpu", "Neg_2": "mine"}
    assert interpreter.layer_calls == {("torch", "Neg"): 1, ("cpu", "Unique"): 1, ("mine", "Neg"): 1}


def test_dead_tensors_are_freed(device):
    proto = parse("(float[3] x) => (float[3] y) { a = Neg(x) b = Exp(a) c = Neg(b) y = Add(b, c) }")
    made, alive = [], []
    for _, results in Interpreter(load_model(proto), device).steps({"x": normal(3)}):
        made.append(weakref.ref(results[0]))
        alive.append([tensor() is not None for tensor in made])
    assert alive[2:] == [[False, True, True], [False, False, False, True]]


def test_initializers_can_be_overridden_and_returned(device):
    proto = parse("(float[2] x, float[2] w) => (float[2] y, float[2] w) { y = Add(x, w) }", w=normal(2))
    interpreter, x = Interpreter(load_model(proto), device), normal(2, seed=1)
    np.testing.assert_array_equal(interpreter.run({"x": x, "w": x})["y"], x + x)
    np.testing.assert_array_equal(interpreter.run({"x": x})["w"], normal(2))
    with pytest.raises(InputError, match="'x'"):
        interpreter.run({})


@pytest.mark.parametrize("trips", [0, 3])
def test_nested_control_flow_reads_outer_tensors(device, trips):
    proto = parse(
        """(float[2] x, int64 n) => (float[2] y, float[N,2] all) {
            step = Exp(x)
            y, all = Loop(n, "", x) <body = b (int64 i, bool go, float[2] s) => (bool on, float[2] t, float[2] u) {
                first = Equal(i, zero)
                t = If(first) <
                    then_branch = p () => (float[2] v) { v = Add(s, step) },
                    else_branch = q () => (float[2] w) { w = Mul(s, step) }>
                on = Identity(go)
                u = Neg(t)
            }>
        }""",
        zero=0,
    )
    interpreter = run_like_ort(proto, device, x=normal(2), n=np.array(trips))
    assert ("Loop_1/If_1/Mul_0" in interpreter.ran_on) == bool(trips)
    assert interpreter.layer_calls["torch", "Neg"] == trips


def test_scan_axes_and_directions(device):
    proto = parse(
        """(float[2] s, float[2,3] x) => (float[2] y, float[2,3] z) {
            y, z = Scan(s, x) <num_scan_inputs = 1, scan_input_axes = [1], scan_input_directions = [1],
                scan_output_axes = [-1], scan_output_directions = [1],
                body = b (float[2] a, float[2] e) => (float[2] t, float[2] u) { t = Sub(e, a) u = Neg(t) }>
        }"""
    )
    run_like_ort(proto, device, s=normal(2), x=normal(2, 3))


def test_a_subgraph_that_falls_back_takes_its_outer_tensors_along(device):
    proto = parse(
        """(float[2] x) => (float[4] y) {
            k = Exp(x)
            s = SequenceConstruct(x, k)
            m = SequenceMap(s) <body = b (float[2] e) => (float[2] f) { f = Add(e, k) }>
            y = ConcatFromSequence <axis = 0> (m)
        }"""
    )
    assert run_like_ort(proto, device, x=normal(2)).ran_on["SequenceMap_2"] == "cpu"


def test_sequences_and_optionals(device):
    proto = parse(
        """(float[3,2] x) => (float[2,3] y, float[2] z) {
            a = SplitToSequence <keepdims = 0> (x)
            e = SequenceAt(a, back)
            b = SequenceErase(a, back)
            c = SequenceInsert(b, e)
            y = ConcatFromSequence <axis = -1, new_axis = 1> (c)
            o = Optional(e)
            z = OptionalGetElement(o)
        }""",
        back=-2,
    )
    assert set(run_like_ort(proto, device, x=normal(3, 2)).ran_on.values()) == {"torch"}


def test_a_function_without_an_entry_runs_its_body(device):
    proto = onnx.parser.parse_model(
        """<ir_version: 10, opset_import: ["": 11, "onnxval": 1]>
        g (float[2,2,2] x) => (float[2,2,2] y) { y = onnxval.Leak <slope = 0.5> (x) }
        <domain: "onnxval", opset_import: ["": 11]>
        Leak <slope> (a) => (c) { b = LeakyRelu <alpha: float = @slope> (a) c = Softmax(b) }"""
    )
    assert run_like_ort(proto, device, x=normal(2, 2, 2)).ran_on["Leak_0/Softmax_1"] == "torch"


def test_failures_name_the_node(device):
    inputs = {"x": normal(3)}
    proto = parse("(float[3] x) => (float[1] y) { [pick] y = Gather(x, i) }", i=i64(3))
    with pytest.raises(ProviderError, match=r"'pick' \(Gather\).*index 3") as raised:
        Interpreter(load_model(proto), device).run(inputs)
    assert (raised.value.node, raised.value.kind) == ("pick", "error")
    with pytest.raises(ProviderError, match="no kernel covers Mystery") as raised:
        Interpreter(load_model(parse("(float[3] x) => (float[3] y) { y = local.Mystery(x) }")), device).run(inputs)
    assert (raised.value.node, raised.value.kind) == ("Mystery_0", "unsupported")


def test_strings_pass_through_ort(device):
    proto = parse("(string[2] x) => (bool[2] y) { y = Equal(x, k) }", opset=19, k=np.array(["é"], object))
    assert Interpreter(load_model(proto), device).run({"x": np.array(["a", "é"], object)})["y"].tolist() == [
        False,
        True,
    ]


@pytest.mark.parametrize(
    "dtype", [np.float32, np.uint64, bool, ml_dtypes.bfloat16, ml_dtypes.float8_e5m2, ml_dtypes.int4]
)
def test_values_survive_torch_and_ort(device, dtype):
    array = np.arange(6).reshape(2, 3).astype(dtype)
    for view in (array, array[::-1], array.T, array[:0], array[1, 1, ...], np.broadcast_to(array, (2, 2, 3))):
        back = to_numpy(to_torch(view, device))
        assert (back.dtype, back.shape, back.tobytes()) == (view.dtype, view.shape, view.tobytes())
    (transposed,) = replay(make_node("Transpose", [array], opset=21), [array])
    assert (transposed.dtype, transposed.tolist()) == (array.dtype, array.T.tolist())


def test_conversion_shares_memory_on_the_cpu():
    array = normal(4).astype(ml_dtypes.bfloat16)
    assert np.shares_memory(to_numpy(to_torch(array)), array)


def test_replay_and_the_kernel_decorator_do_not_import_torch():
    code = "import sys, onnxval.interpreter.replay, onnxval.interpreter.user_kernels; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


@pytest.mark.gpu
def test_tf32_stays_off_whatever_the_process_chose(monkeypatch):
    monkeypatch.setattr(torch.backends.cuda.matmul, "fp32_precision", "tf32")
    x = normal(256, 256)
    model = load_model(parse("(float[256,256] x) => (float[256,256] y) { y = MatMul(x, x) }"))
    # TF32 would be about 0.02 off.
    np.testing.assert_allclose(Interpreter(model, "cuda").run({"x": x})["y"], x.astype(float) @ x, atol=2e-4)
    assert torch.backends.cuda.matmul.fp32_precision == "tf32"


def test_an_operator_redefined_after_the_tables_newest_opset_is_refused():
    table = Table([Op("Relu", lambda x: x), Op("Neg", lambda x: x)], newest=13)
    relu, neg = load_model(parse("(float[2] x) => (float[2] y) { a = Relu(x)  y = Neg(a) }", opset=14)).graph
    assert table.evaluate(neg, [torch.ones(2)])[0].tolist() == [1, 1]
    with pytest.raises(Unsupported, match="Relu at opset 14"):
        table.evaluate(relu, [torch.ones(2)])
