"""A side is judged by the arithmetic that it declares; an undeclared format must leave its mark."""

import numpy as np
import pytest
import torch

import onnxval
from graphs import parse
from onnxval.errors import InputError
from onnxval.load.model import load_model
from onnxval.load.recording_file import RecordingWriter
from onnxval.runtimes import parse_provider
from scripted import Scripted, as_tf32

X, W = np.random.default_rng(0).standard_normal((2, 32, 32), np.float32)


def chain():
    return parse(
        "(float[32, 32] x) => (float[32, 32] y) { [product] a = MatMul(x, w) [squash] b = Tanh(a) y = Mul(b, x) }", w=W
    )


def truncated(value):
    return (value.view(torch.int32) & ~0x1FFF).view(torch.float32)


def with_kernels(provider="triton", **kernels):
    return onnxval.compare(chain(), [Scripted(), provider], {"x": X}, kernels=kernels, atol=0.5).comparisons[0]


PRODUCTS = {
    "tl.dot": ("tf32", lambda a, b: truncated(a) @ truncated(b)),
    "rounded": ("tf32", lambda a, b: as_tf32(a) @ as_tf32(b)),
    "stored as float16": ("f16", lambda a, b: (a.half().float() @ b.half().float()).half().float()),
    "bfloat16 factors": ("bf16", lambda a, b: a.bfloat16().float() @ b.bfloat16().float()),
}


@pytest.mark.parametrize("name", PRODUCTS)
def test_an_undeclared_format_is_named_but_unconfirmed_and_a_fault_where_float32_is_declared(name):
    used, product = PRODUCTS[name]
    found = with_kernels(MatMul=product)
    first = found.first_divergent
    assert (found.verdict, first.node, first.format, first.confirmed) == ("precision", "product", used, False)
    assert f"precision={used}" in found.origin and "no kernel is wrong" not in found.origin
    declared = with_kernels(f"triton:precision={used}", MatMul=product)
    assert declared.verdict == "precision" and "no kernel is wrong" in declared.origin
    assert with_kernels("triton:precision=f32", MatMul=product).faults == ["product"]


@pytest.mark.parametrize("gain", [0.9993, 1.0003, 1.004])
def test_a_fault_of_a_formats_size_is_not_taken_for_it(gain):
    found = with_kernels(MatMul=lambda a, b: a @ b * gain)
    assert found.faults == ["product"]
    assert any("add the option precision=" in note for note in found.notes)


def test_one_kernels_format_does_not_excuse_another_kernel():
    found = with_kernels(MatMul=PRODUCTS["stored as float16"][1], Tanh=lambda a: a.tanh() * 1.0003)
    assert found.faults == ["squash"]


def test_tf32_off_holds_a_kernel_to_float32():
    assert with_kernels("triton:tf32=off", MatMul=PRODUCTS["tl.dot"][1]).faults == ["product"]


@pytest.mark.parametrize("provider", ["triton", "triton:precision=f16"])
@pytest.mark.parametrize(("gain", "verdict"), [(1, "precision"), (1.005, "inconclusive")])
def test_a_long_product_hides_no_fault_in_its_formats_worst_case(provider, gain, verdict):
    x, w = np.random.default_rng(0).standard_normal((2, 8, 1024), np.float32)
    model = parse("(float[8, 1024] x) => (float[8, 8] y) { [product] y = MatMul(x, w) }", w=w.T.copy())
    kernels = {"MatMul": lambda a, b: (a.half().float() @ b.half().float() * gain).half().float()}
    sides = [Scripted(), provider]
    assert onnxval.compare(model, sides, {"x": x}, kernels=kernels, atol=5).comparisons[0].verdict == verdict
    drifting = onnxval.compare(model, sides, {"x": x}, kernels=kernels, atol=1e-6, rtol=0).comparisons[0]
    assert drifting.first_divergent.cause == ("low-precision" if gain == 1 else "unexplained")


@pytest.mark.parametrize(("kind", "dtype"), [("float", np.float32), ("float16", np.float16)])
@pytest.mark.parametrize("unbiased", [False, True])
def test_a_fused_norm_in_float16_does_not_pass_with_the_wrong_variance(kind, dtype, unbiased):
    model = parse(
        f"""({kind}[16, 64] x) => ({kind}[16, 64] y) {{
            m = ReduceMean<axes=[-1]>(x)  c = Sub(x, m)  p = Mul(c, c)  v = ReduceMean<axes=[-1]>(p)
            s = Sqrt(v)  y = Div(c, s) }}""",
        opset=17,
    )

    @onnxval.kernel(inputs=["x"], outputs=["y"])
    def norm(x):
        wide = x.float()
        return ((wide - wide.mean(-1, True)) / wide.std(-1, unbiased, True)).half().to(x.dtype)

    inputs = {"x": X.reshape(16, 64).astype(dtype)}
    found = onnxval.compare(model, [Scripted(), "triton"], inputs, kernels=[norm], atol=0.5).comparisons[0]
    assert (found.verdict in ("inconclusive", "fault")) == unbiased


def test_the_rounding_of_an_attention_mask_is_not_the_largest_error():
    model = parse(
        """(float[32, 32] x, float[32, 32] hidden) => (float[32, 32] y) {
            [product] a = MatMul(x, w)  [mask] m = Mul(hidden, lowest)  b = Add(a, m)  y = Softmax(b) }""",
        w=W,
        lowest=np.array(np.finfo(np.float32).min),
    )
    kernels = {
        "MatMul": lambda a, b: (a @ b).bfloat16().float(),
        "Mul": lambda a, b: ((a * b).view(torch.int32) & ~0xFFFF).view(torch.float32),
    }
    inputs = {"x": X, "hidden": np.eye(32, dtype=np.float32)}
    found = onnxval.compare(model, [Scripted(), "triton:precision=bf16"], inputs, kernels=kernels).comparisons[0]
    assert found.contributors[0] == "product" and "mask" not in found.contributors


def test_a_fault_that_only_float32_shows_is_traced_to_its_pass():
    side = Scripted("gpu", fused={"a": lambda value, _: value * np.float32(1.0002)}, tf32={"a": as_tf32})
    first = onnxval.compare(chain(), [Scripted(), side], {"x": X}, atol=0.5).comparisons[0].first_divergent
    assert (first.node, first.cause, first.optimizers) == ("product", "optimizer", ["Fuse"])


def test_a_declared_format_hides_no_larger_fault():
    assert with_kernels("triton:precision=f16", MatMul=lambda a, b: a @ b * 1.05).faults == ["product"]


@pytest.mark.parametrize(
    ("made_on", "option", "gain", "verdict", "undeclared"),
    [
        ("tensorrt:trt_fp16_enable=1", "", 1, "precision", False),
        ("tensorrt:precision=f16", "", 1.02, "fault", False),
        ("tensorrt", "", 1, "fault", False),
        (None, "", 1, "precision", True),
        (None, "", 1.02, "fault", False),
        (None, ":precision=f16", 1, "precision", False),
        (None, ":precision=f32", 1, "fault", False),
    ],
)
def test_a_float16_engine_of_a_float32_model(tmp_path, made_on, option, gain, verdict, undeclared):
    def half(value):
        return value.astype(np.float16).astype(np.float32)

    a = half(half(X) @ half(W))
    b = half(np.tanh(a) * gain)
    # The last node rounds one operand only, so its error has no mark of its own.
    tensors = {"a": a, "b": b, "y": b * half(X) * np.float32(1.0002)}
    with RecordingWriter(tmp_path / "run", load_model(chain()), "engine", {}) as writer:
        writer.set_meta("provider", made_on)
        writer.begin_sample("one", {"x": X})
        for name, value in tensors.items():
            writer.add_tensor(name, value)
        writer.end_sample({"y": tensors["y"]}, {})
    found = onnxval.compare(chain(), [Scripted(), f"recorded:{tmp_path / 'run'}{option}"], atol=0.5).comparisons[0]
    assert found.verdict == verdict
    assert gain == 1 or found.faults == ["squash"]
    assert verdict == "fault" or found.nodes[1].own.undeclared == undeclared


@pytest.mark.parametrize(
    "provider",
    [
        "cpu:precision=f16",
        "cpu:tf32=on",
        "cpu:opt=none:opt=all",
        "cpu:disable=ConstantFolding:disable=MatMulAddFusion",
        "cuda:precision=bf16",
        "cuda:tf32=off:precision=tf32",
        "reference:precision=tf32",
        "triton:precision=f16",
        "triton:precision=f8",
        "tensorrt:tf32=off",
        "tensorrt:precision=f32",
        "tensorrt:precision=tf32:trt_fp16_enable=1",
    ],
)
def test_an_option_that_cannot_be_honoured_is_an_error(provider, monkeypatch):
    monkeypatch.delenv("NVIDIA_TF32_OVERRIDE", raising=False)
    with pytest.raises(InputError):
        runtime = parse_provider(provider)
        runtime.check(load_model(chain()))
        runtime.start()


def test_precision_reaches_the_execution_provider():
    assert parse_provider("cuda:precision=FP32").execution_options == {"use_tf32": "0"}
    engine = parse_provider("tensorrt:precision=f16")
    assert engine.execution_options == {"trt_fp16_enable": "True"}
    assert engine.in_full_precision().execution_options == {}


def test_the_tf32_of_an_lstm_is_not_laid_on_the_node_that_expands_its_state():
    model = parse(
        """(float[2, 4, 8] x) => (float[2, 1, 4, 8] y) {
            s = Shape<start=1>(x)  t = Concat<axis=0>(one, s)  h = Expand(state, t)
            [lstm] y = LSTM<hidden_size=8>(x, w, r, "", "", h, h) }""",
        one=np.array([1]),
        state=X[:1, None, :8],
        w=W[None, :, :8] / 4,
        r=W[None, :, 8:16] / 4,
    )
    sides = [Scripted(), Scripted("gpu", tf32={"y": as_tf32}, hides={"s", "t", "h"})]
    first = onnxval.compare(model, sides, {"x": X[:8, :8].reshape(2, 4, 8)}).comparisons[0].first_divergent
    assert (first.node, first.cause, first.confirmed) == ("lstm", "tf32", True)
