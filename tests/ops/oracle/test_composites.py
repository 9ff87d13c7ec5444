"""Recurrences, attention and ONNX Runtime's fused operators: healthy runs pass, and small faults do not."""

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from ops.oracle.auditing import audited, finding, one_node
from ops.oracle.composites import MS, NODES, ROWS, SCALE, WEIGHTS, attention, heads, levels, real, recurrent

from graphs import parse
from onnxval.arithmetic import Arithmetic
from onnxval.audit.findings import Right, Unknown
from onnxval.interpreter.run import Interpreter
from onnxval.load.model import load_model
from onnxval.ops import Trait, op_of, oracle
from scripted import Scripted


def node_of(case):
    return next(iter(load_model(case[0]).graph))


def on_ort(case, provider="CPUExecutionProvider", **provider_options):
    options = ort.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    session = ort.InferenceSession(case[0].SerializeToString(), options, [(provider, provider_options)])
    return dict(zip((each.name for each in session.get_outputs()), session.run(None, case[1]), strict=True))


def judge_of(case, device="cpu", **arithmetic):
    node = node_of(case)
    inputs = [value and oracle.Estimate.exactly(case[1][value.name], device) for value in node.inputs]
    estimates = oracle.estimate(node, inputs, Arithmetic(**arithmetic))
    return lambda outputs: oracle.check(node, inputs, estimates, [outputs.get(v.name) for v in node.outputs], "test")


def with_first(outputs, change):
    first = next(iter(outputs))
    return outputs | {first: change(outputs[first])}


def in_float16(case):
    model = onnx.ModelProto.FromString(case[0].SerializeToString())
    for tensor in (each.type.tensor_type for each in model.graph.input):
        tensor.elem_type = onnx.TensorProto.FLOAT16 if tensor.elem_type == onnx.TensorProto.FLOAT else tensor.elem_type
    return model, {name: x.astype(np.float16) if x.dtype == np.float32 else x for name, x in case[1].items()}


def one_element_off(y):
    y = y.copy()
    y.flat[np.abs(y[:1]).argmax()] *= 1.01
    return y


PRODUCTS = [name for name, case in NODES.items() if op_of(node_of(case)).traits == Trait.PRODUCT]
# ONNX Runtime has these in float32 only.
HALVES = [name for name in NODES if not name.startswith(("DynamicQuantize", "QEmbed", "chaotic"))]


@pytest.mark.parametrize("name", NODES)
def test_float32_passes_and_its_faults_do_not(name, device):
    case = NODES[name]
    judge, outputs = judge_of(case, device), on_ort(case)
    healthy = judge(outputs)
    assert (healthy.outside, healthy.precision) == (0, None)
    assert judge(with_first(outputs, lambda y: y * np.float32(1.0001))).outside
    assert judge(with_first(outputs, one_element_off)).outside
    assert not judge(Interpreter(load_model(case[0]), device).run(case[1])).outside


@pytest.mark.parametrize("name", HALVES)
def test_float16_passes_and_keeps_its_types(name, device):
    case = in_float16(NODES[name])
    judge, outputs, ours = judge_of(case, device), on_ort(case), Interpreter(load_model(case[0]), device).run(case[1])
    assert not judge(outputs).outside and not judge(ours).outside
    assert [x.dtype for x in ours.values()] == [x.dtype for x in outputs.values()]


@pytest.mark.parametrize("name", [name for name in PRODUCTS if not name.startswith("chaotic")])
def test_tf32_is_admitted_only_where_the_runtime_has_it(name):
    case = NODES[name]
    factors = ["x0", "x1"] if name.startswith(("Fused", "packed")) else ["x0", "x1", "x2"]
    # Its image is no factor: the blended samples are.
    factors = ["x1"] if name == "DeformConv" else factors
    outputs = on_ort(
        (case[0], case[1] | {key: (case[1][key].view(np.int32) & ~0x1FFF).view(np.float32) for key in factors})
    )
    first = dict([next(iter(outputs.items()))])
    error = judge_of(case, tf32=True)(first)
    assert (error.outside, error.precision) == (0, "tf32")
    assert judge_of(case)(first).outside


@pytest.mark.cuda
@pytest.mark.parametrize("tf32", [False, True])
@pytest.mark.parametrize("name", PRODUCTS)
def test_cuda_passes(name, tf32):
    try:
        outputs = on_ort(NODES[name], "CUDAExecutionProvider", use_tf32=int(tf32))
    except Exception as error:  # ORT's exceptions share no base class
        pytest.skip(f"ORT CUDA refuses this node: {error}")
    assert not judge_of(NODES[name], "cuda", tf32=tf32)(outputs).outside


def test_a_fault_late_in_a_chaotic_sequence_is_caught():
    def late(y):
        return np.concatenate([y[:-3], y[-3:] * np.float32(1.0001)])

    case = NODES["chaotic LSTM"]
    assert judge_of(case)({"y0": late(on_ort(case)["y0"])}).outside


def test_a_chaotic_sequence_is_not_judged_without_its_states():
    model, feeds = recurrent("RNN", 60, 1, 64, gain=8, only_last=True)
    found = finding((model, feeds))
    assert isinstance(found, Unknown) and not found.failed and "amplifies" in found.reason
    model = parse(
        "(float[60,1,12] x0) => (float[] y) { s = RNN<hidden_size=64>(x0, x1, x2) y = Neg(s) }",
        x1=feeds["x1"],
        x2=feeds["x2"],
    )
    (found,) = audited(model, {"x0": feeds["x0"]}, Scripted(hides=["s"])).findings
    assert isinstance(found, Unknown) and "amplifies" in found.reason


@pytest.mark.parametrize(
    ("case", "words"),
    [
        (recurrent("LSTM", clip=0.5), "cell state"),
        (recurrent("RNN", activations=["ThresholdedRelu"]), "default alpha"),
        (
            one_node(MS + "QLinearSoftmax", levels(9, 4), SCALE * 5, np.uint8(0), np.float32(1 / 255), np.uint8(0)),
            "multiplies by 254",
        ),
    ],
)
def test_known_departures_are_named(case, words):
    if case[0].graph.name == "QLinearSoftmax":
        case[0].graph.node[0].attribute.append(onnx.helper.make_attribute("opset", 13))
    assert words in finding(case).diagnosis
    assert isinstance(finding(case, Scripted()), Right)


def test_a_clip_that_the_cell_state_never_reaches_is_right():
    assert isinstance(finding(recurrent("LSTM", steps=2, clip=2.0)), Right)


def test_quantized_where_is_judged():
    inputs = (
        real(9, 40) > 0,
        levels(9, 40),
        SCALE,
        np.uint8(3),
        levels(40),
        SCALE * 2,
        np.uint8(9),
        SCALE * 3,
        np.uint8(5),
    )
    case = one_node(MS + "QLinearWhere", *inputs)
    judge, outputs = judge_of(case), on_ort(case)
    assert not judge(outputs).outside and judge(with_first(outputs, lambda y: y ^ 2)).outside


def test_a_query_that_sees_no_key_gives_zeros():
    case = attention(heads(3), heads(4), heads(4), np.arange(12).reshape(3, 4) > 3)
    judge, outputs = judge_of(case), on_ort(case)
    assert not judge(outputs).outside
    assert judge(with_first(outputs, lambda y: np.where(y == 0, np.float32(0.01), y))).outside


@pytest.mark.parametrize(
    "body",
    [
        "q, s, z = DynamicQuantizeLinear(x) y = com.microsoft.MatMulIntegerToFloat(q, levels, s, scale, z)",
        "t = Tanh(x) y = com.microsoft.MultiHeadAttention<num_heads=2>(t, t, t)",
        "t = Tanh(x) y = com.microsoft.SkipLayerNormalization(t, x, gamma)",
        "t = Tanh(x) y = GRU<hidden_size=32>(t, w, w)",
    ],
)
def test_allowances_are_carried_through_a_fused_region(body):
    weights = {"levels": WEIGHTS, "scale": SCALE, "gamma": real(32), "w": real(1, 96, 32, scale=0.2)}
    model = parse(f"(float[2,6,32] x) => (float[] y) {{ {body} }}", **weights)
    for gain, kind in ((1, "Right"), (1.001, "Wrong")):
        runtime = Scripted(hides="qszt", changes={"y": lambda y, call, gain=gain: y * gain})
        (found,) = audited(model, {"x": ROWS}, runtime).findings
        assert (type(found).__name__, len(found.region.nodes)) == (kind, 2)


@pytest.mark.parametrize(("shift", "kind"), [(0, "Right"), (300, "Wrong")])
def test_weights_that_are_quantized_on_a_tie_inside_a_region_are_judged(shift, kind):
    weights = np.linspace(0, 25.5, 8, dtype=np.float32).reshape(4, 2)
    weights[1, 0] = 0.35
    model = parse(
        "(uint8[3,4] x) => (int32[3,2] y) { q, s, z = DynamicQuantizeLinear(w) y = MatMulInteger(x, q) }", w=weights
    )
    runtime = Scripted(hides="qsz", changes={"y": lambda y, call: y + shift})
    (found,) = audited(model, {"x": levels(3, 4)}, runtime).findings
    assert type(found).__name__ == kind
