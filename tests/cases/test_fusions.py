"""More of each kind: ORT's wrong rewrites are faults, and its right ones never are."""

import numpy as np
import pytest

import onnxval
from fusions import GRAPHS
from graphs import normal, parse
from onnxval.load.model import load_model
from onnxval.workers import open_provider
from reported import require_difference

PROVIDERS = "cpu:opt=none,cpu"
QDQ = "QDQSelectorActionTransformer"


def both(name):
    return [f"uint8 {name}", f"int8 {name}"]


# The guilty pass, and the operators of the region.
WRONG = {
    "Pad, MaxPool 2x2": ("Pad_Fusion", "Pad MaxPool"),
    "Pad, MaxPool with ceil_mode": ("Pad_Fusion", "Pad MaxPool"),
    "Pad, Cast, MaxPool": ("Pad_Fusion", "Pad Cast MaxPool"),
    "Transpose, MatMul of a vector": ("MatmulTransposeFusion", "Transpose MatMul"),
    "LayerNorm of a fourth power": ("LayerNormFusionL1", "ReduceMean Sub Pow ReduceMean Add Sqrt Div Mul Add"),
    **dict.fromkeys(both("two grids in a row"), ("DoubleQDQPairsRemover", "QuantizeLinear DequantizeLinear " * 2)),
    **dict.fromkeys(
        both("two grids, fine first"),
        ("DoubleQDQPairsRemover", "QuantizeLinear DequantizeLinear Identity QuantizeLinear DequantizeLinear"),
    ),
    # The fused kernel multiplies by floor(1 / scale), which is 254 for float32's 1/255.
    **dict.fromkeys(
        [*both("Softmax on a coarse grid"), *both("Softmax on the quantizer's grid"), *both("attention")],
        (QDQ, "DequantizeLinear Softmax QuantizeLinear"),
    ),
    **dict.fromkeys(both("AveragePool, ceil_mode"), (QDQ, "DequantizeLinear AveragePool QuantizeLinear")),
}
TIES = [name for name in GRAPHS if "on ties" in name and name != "int8 Add on ties"]
COARSE = ["int4 MatMul", "float16 Conv chain", *both("Conv with float weights")]


def judged(name, **options):
    model, inputs = GRAPHS[name]
    return onnxval.compare(model, PROVIDERS, inputs, **options).comparisons[0]


@pytest.mark.parametrize("name", WRONG)
def test_a_wrong_rewrite_is_blamed_with_its_pass(name):
    require_difference(PROVIDERS, *GRAPHS[name])
    guilty, operators = WRONG[name]
    found = judged(name)
    first = found.first_divergent
    assert (found.verdict, first.provider, first.cause, first.optimizers) == ("fault", "cpu", "optimizer", [guilty])
    assert [node.partition("_")[0] for node in first.region] == operators.split()
    assert found.cure.provider == f"cpu:disable={guilty}"
    assert found.summary.startswith("1 wrong fused region;")
    assert not any("VNNI" in note for note in found.notes)


@pytest.mark.parametrize("name", TIES)
def test_ties_rounded_the_other_way_are_a_flip(name):
    require_difference(PROVIDERS, *GRAPHS[name])
    found = judged(name, atol=1e-4, explain=False)
    assert (found.verdict, found.first_divergent.op_type, found.faults) == ("flip", "QuantizeLinear", [])


@pytest.mark.parametrize("name", COARSE)
def test_deliberate_low_precision_is_neither_fault_nor_flip(name):
    require_difference(PROVIDERS, *GRAPHS[name], at_least=1e-4)
    found = judged(name, atol=0.2)
    assert (found.verdict, found.first_divergent.cause, found.flips) == ("precision", "low-precision", [])


@pytest.mark.parametrize("name", [name for name in GRAPHS if name not in [*WRONG, *TIES, *COARSE]])
def test_a_right_rewrite_is_judged_and_cleared(name):
    found = judged(name, explain=False)
    # Through ten quantized layers, one tie can grow past the gate.
    assert found.verdict in ("identical", "rounding", "precision", *["flip"] * ("ten Convs" in name))
    assert [node.name for node in found.nodes if node.status == "unjudged"] == []


@pytest.mark.parametrize("name", both("ten Convs"))
def test_quantized_tensors_are_found_under_their_own_names(name):
    model, inputs = load_model(GRAPHS[name][0]), GRAPHS[name][1]
    tapped = []
    for spec in PROVIDERS.split(","):
        with open_provider(spec) as provider, provider.load(model) as session:
            tapped.append({name: np.array(value) for name, value in session.tap(inputs, 1 << 24).tensors})
    assert {f"a{layer}_q" for layer in range(11)} <= tapped[1].keys()
    assert tapped[1]["a1_q"].dtype == tapped[0]["a1_q"].dtype
    np.testing.assert_allclose(tapped[1]["a1_q"].astype(int), tapped[0]["a1_q"].astype(int), atol=1)


def test_qlinear_tensors_are_found_after_ort_has_moved_their_channels_last():
    grid = "s, zero"
    convolve = f"{grid}, w, ws, wzero, {grid}"
    text = f"""(float[1,8,6,6] x) => (float[1,8,3,3] y) {{
        a = QuantizeLinear(x, {grid})
        b = QLinearConv<pads=[1,1,1,1]>(a, {convolve})
        c = QLinearConv<pads=[1,1,1,1]>(b, {convolve})
        d = com.microsoft.QLinearAdd(b, {grid}, c, {grid}, {grid})
        e = MaxPool<kernel_shape=[2,2], strides=[2,2]>(d)
        f = QLinearConv<pads=[1,1,1,1]>(e, {convolve})
        y = DequantizeLinear(f, {grid})
    }}"""
    weights = {"w": (normal(8, 8, 3, 3) * 30).astype(np.int8), "ws": np.float32(0.004), "wzero": np.int8(0)}
    model = parse(text, s=np.float32(0.05), zero=np.uint8(128), **weights)
    found = onnxval.compare(model, PROVIDERS, {"x": normal(1, 8, 6, 6)}).comparisons[0]
    assert [node.accumulated and node.accumulated.differing for node in found.nodes] == [0] * 7
