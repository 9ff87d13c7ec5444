import importlib.util
import subprocess
import sys

import numpy as np
import pytest

import onnxval
from graphs import normal, parse
from onnxval.load.model import load_model
from onnxval.runtimes import Provider, parse_provider
from onnxval.runtimes.openvino.runtime import OpenVinoRuntime, core
from onnxval.testing import assert_conforms
from scripted import Scripted

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("openvino"), reason="needs OpenVINO")
CONV = "Conv<pads=[1, 1, 1, 1]>"
INPUTS = {"x": normal(1, 16, 8, 8, seed=1)}


def residual():
    return parse(
        f"""(float[1, 16, 8, 8] x) => (float[1, 16, 8, 8] y) {{
            [stem] a = {CONV}(x, w)  b = Relu(a)
            [inner] c = {CONV}(b, w)  d = Relu(c)  [outer] e = {CONV}(d, w)  [sum] f = Add(e, b)  g = Relu(f)
            [head] y = {CONV}(g, w) }}""",
        w=normal(16, 16, 3, 3) / 12,
    )


@pytest.fixture(autouse=True)
def _in_process(monkeypatch):
    monkeypatch.setattr(OpenVinoRuntime, "needs_worker", False)


def compare(model, provider, inputs=INPUTS, **options):
    return onnxval.compare(model, [Scripted(), provider], inputs, **options).comparisons[0]


def test_it_conforms_in_a_worker_which_tells_its_precision(monkeypatch):
    monkeypatch.undo()
    assert_conforms(runtime := parse_provider("openvino"))
    assert runtime.precision == core().get_property("CPU", "INFERENCE_PRECISION_HINT").get_type_name()


def test_in_float32_each_fused_kernel_is_judged():
    found = compare(residual(), "openvino:precision=f32")
    assert (found.verdict, found.coverage.judged) == ("rounding", 8)
    assert next(node.region for node in found.nodes if node.name == "sum")[:2] == ["outer", "sum"]


@pytest.mark.parametrize(("atol", "verdict"), [(0.5, "precision"), (1e-4, "drift")])
def test_bfloat16_is_confirmed_and_cured(atol, verdict):
    if Provider(parse_provider("openvino")).runtime.precision != "bf16":
        pytest.skip("needs a CPU on which OpenVINO picks bfloat16")
    found = compare(residual(), "openvino", atol=atol)
    first = found.first_divergent
    assert (found.verdict, found.coverage.judged, found.cure.provider) == (verdict, 8, "openvino:precision=f32")
    assert (first.cause, first.format, first.confirmed) == ("low-precision", "bf16", True)


@pytest.mark.parametrize("provider", ["openvino", "openvino:precision=f32"])
def test_a_planted_fault_is_found_even_below_the_rounding_of_bfloat16(provider, monkeypatch):
    from onnxval.runtimes.openvino import session

    drop = session._drop_identities

    def plant(model):
        drop(model)
        (conv,) = (node for node in model.get_ordered_ops() if node.get_friendly_name() == "inner")
        weights = session.ov.op.Constant(conv.input_value(1).get_node().data * np.float32(1.001))
        conv.input(1).replace_source_output(weights.output(0))

    monkeypatch.setattr(session, "_drop_identities", plant)
    found = compare(residual(), provider)
    assert (found.verdict, found.first_divergent.node) == ("fault", "inner")
    assert not {"stem", "outer", "head"} & set(found.faults)


def test_subgraphs_float16_and_float64_are_judged():
    model = parse(
        """(float[4, 4] x, bool go) => (float[4, 4] y) {
            h = Cast<to=10>(x)  i = Mul(h, h)  j = Softmax(i)  k = Cast<to=11>(j)  l = Sqrt(k)  m = Cast<to=1>(l)
            y = If(go) <then_branch = yes () => (float[4, 4] t) { t = MatMul(m, x) },
                        else_branch = no () => (float[4, 4] u) { u = Neg(m) }> }"""
    )
    found = compare(model, "openvino:precision=f32", {"x": normal(4, 4), "go": np.array(True)}, atol=0.05)
    assert (found.verdict, found.coverage.judged) == ("precision", found.coverage.nodes)


def test_what_it_cannot_do_is_an_error():
    with pytest.raises(onnxval.InputError, match="cannot compute in TF32"):
        parse_provider("openvino:precision=tf32")
    with pytest.raises(onnxval.ProviderError, match="has no device NOWHERE"):
        Provider(parse_provider("openvino:device=nowhere"))
    with pytest.raises(onnxval.ProviderError, match=r"^No conversion rule found for operations: local\.Odd$"):
        Provider(parse_provider("openvino")).load(
            load_model(parse("(float[2] x) => (float[2] y) { y = local.Odd(x) }"))
        )
    assert parse_provider("OpenVINOExecutionProvider:precision=FP16").execution_options == {"precision": "FP16"}


def test_importing_it_loads_no_telemetry():
    code = "from onnxval.runtimes.openvino.runtime import core, sys; core(); print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert "openvino._pyopenvino" in loaded and "telemetry" not in loaded


@pytest.mark.parametrize("provider", ["openvino", "openvino:precision=f32"])
def test_its_way_of_dequantizing_is_no_fault(provider):
    model = parse(
        f"""(float[1, 16, 8, 8] x) => (float[1, 16, 8, 8] y) {{
            a = QuantizeLinear(x, s, z)  b = DequantizeLinear(a, s, z)  w = DequantizeLinear(levels, step)
            c = {CONV}(b, w)  d = QuantizeLinear(c, s, z)  y = DequantizeLinear(d, s, z) }}""",
        s=np.float32(0.037),
        z=np.int8(-21),
        levels=(normal(16, 16, 3, 3) * 30).astype(np.int8),
        step=np.float32(0.0021),
    )
    found = compare(model, provider, atol=0.5)
    assert (found.faults, found.coverage.judged, found.doubts) == ([], found.coverage.nodes, [])
