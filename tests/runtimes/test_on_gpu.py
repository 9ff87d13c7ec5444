import numpy as np
import pytest
import torch
import triton
import triton.language as tl

import onnxval
from graphs import normal, parse

SIZE = 64
PRODUCT = parse(
    "(float[64, 64] x) => (float[64, 64] y) { [n1] a = MatMul(x, w) [n10] b = Tanh(a) [last] y = Mul(b, x) }",
    w=normal(SIZE, SIZE) / 8,
)
INPUTS = {"x": normal(SIZE, SIZE, seed=1)}


@triton.jit
def _dot(a, b, c, SIZE: tl.constexpr):
    at = tl.arange(0, SIZE)[:, None] * SIZE + tl.arange(0, SIZE)[None, :]
    tl.store(c + at, tl.dot(tl.load(a + at), tl.load(b + at)))


def matmul(a, b):
    c = torch.empty_like(a)
    _dot[(1,)](a.contiguous(), b.contiguous(), c, SIZE)
    return c


@pytest.mark.gpu
def test_a_kernel_with_tl_dot_is_recognised_as_tf32():
    sides = ["cpu", "triton", "triton:precision=tf32", "triton:precision=f32"]
    silent, declared, strict = onnxval.compare(PRODUCT, sides, INPUTS, kernels={"MatMul": matmul}).comparisons
    first = silent.first_divergent
    assert (silent.verdict, first.node, first.cause, first.confirmed) == ("precision", "n1", "tf32", False)
    assert (declared.verdict, strict.faults) == ("precision", ["n1"])


@pytest.mark.cuda
def test_the_tf32_of_an_lstm_is_laid_on_it():
    model = parse(
        """(float[8, 16, 64] x) => (float[8, 1, 16, 64] y) {
            s = Shape<start=1>(x)  t = Concat<axis=0>(one, s)  h = Expand(state, t)
            [lstm] y = LSTM<hidden_size=64>(x, w, r, "", "", h, h) }""",
        one=np.array([1]),
        state=normal(1, 1, 64),
        w=normal(1, 256, 64) / 8,
        r=normal(1, 256, 64, seed=2) / 8,
    )
    (found,) = onnxval.compare(model, "cpu,cuda", {"x": normal(8, 16, 64, seed=1)}).comparisons
    first = found.first_divergent
    assert (found.verdict, first.node, first.cause, first.confirmed) == ("precision", "lstm", "tf32", True)


@pytest.mark.cuda
def test_a_node_is_moved_to_the_cpu_only_as_asked():
    moved, along = onnxval.compare(PRODUCT, "cpu,cuda:precision=f32:cpu=n10,cuda:cpu=n1", INPUTS).comparisons
    assert moved.verdict in ("identical", "rounding")
    assert [node.ran_on for node in moved.nodes] == ["cuda", "cpu", "cuda"]
    assert "also moved n10 " in along.failure.message
