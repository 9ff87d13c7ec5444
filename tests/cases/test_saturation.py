"""On an x86 CPU without VNNI, ORT's uint8 by int8 products saturate. That is a fault, with a cure of its own."""

import numpy as np
import pytest

import onnxval
from graphs import normal, parse
from on_ort import int8_products_saturate
from onnxval.load.model import load_model
from onnxval.workers import open_provider

SATURATES = int8_products_saturate()
CURED = "cpu:session.x64quantprecision=1"
CHAIN = """(float[1,8,8,8] x) => (float[1,8,4,4] y) {
    w = DequantizeLinear(w8, ws, wz)
    v = DequantizeLinear(v8, ws, vz)
    xq = QuantizeLinear(x, s, z)  xd = DequantizeLinear(xq, s, z)
    [conv1] a = Conv(xd, v)
    aq = QuantizeLinear(a, s, z)  ad = DequantizeLinear(aq, s, z)
    [leaky] b = LeakyRelu<alpha=0.1>(ad)
    bq = QuantizeLinear(b, t, z)  bd = DequantizeLinear(bq, t, z)
    [pool] c = MaxPool<kernel_shape=[2,2], strides=[2,2]>(bd)
    cq = QuantizeLinear(c, t, z)  cd = DequantizeLinear(cq, t, z)
    [conv2] d = Conv(cd, w)
    dq = QuantizeLinear(d, u, z)  y = DequantizeLinear(dq, u, z)
}"""


def chain():
    """Only the weights of conv2 are large enough to saturate."""
    small, large = (normal(8, 8, 1, 1) * 15).astype(np.int8), np.full((8, 8, 1, 1), 127, np.int8)
    scales = {name: np.float32(scale) for name, scale in {"s": 0.031, "t": 0.029, "u": 0.11, "ws": 0.0071}.items()}
    return parse(CHAIN, v8=small, w8=large, wz=np.int8(0), vz=np.int8(0), z=np.uint8(128), **scales)


def test_a_conv_after_channels_last_nodes_is_judged_alone():
    inputs = {"x": normal(1, 8, 8, 8)}
    with open_provider("cpu") as provider, provider.load(load_model(chain())) as session:
        assert "cq" in session.tap(inputs, 1 << 24).names
    found = onnxval.compare(chain(), "cpu:opt=none,cpu", inputs).comparisons[0]
    if SATURATES:
        assert (found.first_divergent.node, len(found.faults), found.cure.provider) == ("conv2", 3, CURED)
        assert found.summary.startswith("1 wrong fused region;")
    else:
        assert found.faults == []


@pytest.mark.skipif(not SATURATES, reason="needs an x86 CPU without VNNI")
@pytest.mark.parametrize(
    ("provider", "cure"), [("cpu", CURED), ("cpu:opt=none", "cpu:opt=extended:session.x64quantprecision=1")]
)
def test_saturation_is_named_and_cured(provider, cure):
    text = "(uint8[8,64] x) => (int32[8,16] y) { [product] y = MatMulInteger(x, w, xz, wz) }"
    model = parse(text, w=np.full((64, 16), 127, np.int8), xz=np.uint8(0), wz=np.int8(0))
    found = onnxval.compare(model, ["reference", provider], {"x": np.full((8, 64), 255, np.uint8)}).comparisons[0]
    assert (found.faults, found.first_divergent.provider, found.cure.provider) == (["product"], provider, cure)
    assert "lacks VNNI" in found.notes[0]
