"""Through a fused region, the allowance admits the ways in which kernels are written, and not their mistakes."""

import numpy as np
import pytest
import torch

import onnxval
from fused import between, compare, matching
from graphs import normal, parse


def verdict(model, inputs, kernel):
    found = onnxval.compare(model, "cpu,triton:precision=f32", inputs, kernels=[kernel]).comparisons[0].verdict
    return "pass" if found in ("identical", "rounding", "precision") else found


def expected(way):
    return "fault" if way.startswith("wrong") else "pass"


@pytest.mark.parametrize("way", ["as written", "folded", "wrong mean", "wrong channel order", "wrong by float16"])
def test_preprocessing(way):
    mean, std = np.float32([[123.675, 116.28, 103.53], [58.395, 57.12, 57.375]]).reshape(2, 3, 1, 1)
    model = parse(
        """(uint8[1,16,16,3] x) => (float[1,3,16,16] y) {
            t = Transpose<perm=[0,3,1,2]>(x) f = Cast<to=1>(t) c = Sub(f, mean) y = Div(c, std)
        }""",
        mean=mean,
        std=std,
    )

    def normalise(x, mean, std):
        x = x.permute(0, 3, 1, 2).flip([1] if way == "wrong channel order" else [])
        y = (x - (mean.round() if way == "wrong mean" else mean)) / std
        return x * (1 / std) - mean / std if way == "folded" else y.half().float() if "float16" in way else y

    image = np.arange(768).reshape(1, 16, 16, 3).astype(np.uint8)
    assert verdict(model, {"x": image}, between("x mean std", "y", normalise)) == expected(way)


LAYER_NORM = """(float[8,384] x) => (float[8,384] y) {
    m = ReduceMean<axes=[-1]>(x) d = Sub(x, m) p = Pow(d, two) v = ReduceMean<axes=[-1]>(p)
    e = Add(v, epsilon) s = Sqrt(e) z = Div(d, s) g = Mul(z, w) y = Add(g, b)
}"""


def layer_norm_pattern(op, x, epsilon, w, b):
    centred = x - op.ReduceMean(x)
    return centred / op.Sqrt(op.ReduceMean(op.Pow(centred, 2.0)) + epsilon) * w + b


def layer_norm_model(epsilon):
    return parse(LAYER_NORM, 17, two=np.float32(2), epsilon=np.float32(epsilon), w=normal(384, seed=1), b=normal(384))


def layer_norm(x, epsilon, w, b, way):
    mean, variance = x.mean(-1, keepdim=True), x.var(-1, keepdim=True, correction=way == "wrong correction")
    if way == "one pass":
        variance = x.square().mean(-1, keepdim=True) - mean.square()
    inverse = 1 / (variance.sqrt() + epsilon) if way == "wrong place for epsilon" else (variance + epsilon).rsqrt()
    return (x - mean * (1 + 1e-7 * (way == "mean off by rounding"))) * inverse * w * (
        1 + 1e-4 * (way == "wrong gain")
    ) + b


@pytest.mark.parametrize("way", ["two passes", "one pass", "wrong correction", "wrong place for epsilon", "wrong gain"])
def test_layer_norm(way):
    kernel = matching(layer_norm_pattern, layer_norm, way=way)
    assert verdict(layer_norm_model(1e-5), {"x": normal(8, 384) / 8 + 0.25}, kernel) == expected(way)


def test_a_large_error_does_not_pass_for_lying_within_an_allowance_that_admits_anything():
    # With no variance and next to no epsilon, any rounding of the mean is magnified a million times.
    kernel = matching(layer_norm_pattern, layer_norm, way="mean off by rounding")
    found = compare(layer_norm_model(1e-12), {"x": np.full((8, 384), 1 / 16, np.float32)}, [kernel], atol=1)
    assert found.verdict == "inconclusive" and "may be rounding or a bug" in found.summary


ATTENTION = """(float[20,W] x, float[20] mask) => (float[20,W] y) {
    q = MatMul(x, wq) k = MatMul(x, wk) v = MatMul(x, wv) t = Transpose(k)
    s = MatMul(q, t) r = Mul(s, scale) l = Add(r, mask) p = Softmax(l) z = MatMul(p, v) y = MatMul(z, wo)
}"""


def attend(q, k, v, mask, way):
    scale = (q.shape[1] + (way == "wrong scale")) ** -0.5
    logits = (q * scale) @ k.T + (0 if way == "wrong without mask" else mask)
    if way != "online":
        return (logits.softmax(1).half().float() if way == "wrong by float16" else logits.softmax(1)) @ v
    peak, total, result = torch.full_like(q[:, :1], -torch.inf), 0, 0
    for block, values in zip((logits * 1.442695).split(8, 1), v.split(8), strict=True):
        peak, before = peak.maximum(block.amax(1, keepdim=True)), peak
        weights, rescale = (block - peak).exp2(), (before - peak).exp2()
        total, result = total * rescale + weights.sum(1, keepdim=True), result * rescale + weights @ values
    return result / total


@pytest.mark.parametrize("way", ["as written", "online", "wrong scale", "wrong without mask", "wrong by float16"])
@pytest.mark.parametrize("projections", [False, True])
def test_attention(projections, way):
    """With the projections, the allowance that is carried through them would admit the subtler mistakes."""
    weights = {f"w{name}": normal(256, 256, seed=seed) / 16 for seed, name in enumerate("qkvo", 1)}
    model = parse(ATTENTION, scale=np.float32(1 / 16), **weights)
    kernel = between("q k v mask", "z", attend, way=way)
    if projections:
        kernel = between("x wq wk wv wo mask", "y", lambda x, q, k, v, o, m: attend(x @ q, x @ k, x @ v, m, way) @ o)
    inputs = {"x": normal(20, 256), "mask": np.float32([0] * 17 + [-1e4] * 3)}
    assert verdict(model, inputs, kernel) == expected(way)


def test_one_output_need_not_be_computed_from_another_as_it_was_rounded():
    model = parse("(float16[64] x, float16[64] r) => (float16[64] s, float16[64] y) { s = Add(x, r) y = Sub(s, x) }")
    inputs = {"x": 100 * normal(64, dtype=np.float16), "r": normal(64, seed=1, dtype=np.float16)}
    assert not compare(model, inputs, [between("x r", "s y", lambda x, r: (x + r, r))]).faults
