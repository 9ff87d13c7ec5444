"""A write out of bounds and an element never written are named, and healthy kernels raise no alarm."""

import numpy as np
import pytest
import torch
import triton
import triton.language as tl

from fused import between, compare
from graphs import parse

TYPES = {"float": np.float32, "float16": np.float16, "int64": np.int64, "uint8": np.uint8, "bool": np.bool_}


@triton.jit
def copy(source, target, first, end, STRIDE: tl.constexpr = 1):
    index = tl.arange(0, 512) - 8
    inside = (first <= index) & (index < end)
    tl.store(target + index * STRIDE, tl.load(source + index, inside), inside)


def copied(x, y, first=0, end=300):
    copy[(1,)](x, y, first, end, y.stride(0))
    return y


def run(kernel, kind="float", **options):
    """As uint8, the input holds every value, and so the poison too."""
    model = parse(f"({kind}[300] x) => ({kind}[300] y) {{ y = Identity(x) }}")
    return compare(model, {"x": np.arange(300).astype(TYPES[kind])}, {"Identity": kernel}, **options)


def description(kernel, kind="float"):
    found = run(kernel, kind)
    assert found.faults == ["Identity_0"]
    return found.first_divergent.description


@pytest.mark.parametrize("kind", TYPES)
def test_each_type(kind):
    assert run(lambda x: copied(x, torch.empty_like(x)), kind).verdict == "identical"
    too_far = description(lambda x: copied(x, torch.empty_like(x), end=305), kind)
    assert "wrote out of bounds: 5 elements past the end of its output y" in too_far
    too_few = description(lambda x: copied(x, torch.empty_like(x), end=256), kind)
    assert "left 44 of 300 elements of y never written, the first at [256]" in too_few


@pytest.mark.parametrize(
    ("kernel", "words"),
    [
        (lambda x: copied(x, x.new_zeros(300), first=-1), "1 element before the start of its output y"),
        (lambda x: copied(x.clone(), x, end=302).clone(), "2 elements past the end of its input x"),
        (lambda x: copied(x, x.new_empty(299)).new_tensor(x.tolist()), "of a tensor of shape [299] that it allocated"),
        # The missing element would be right if fresh memory held zeros, as it often does.
        (lambda x: copied(x, torch.empty(300, device=x.device), first=1), "1 of 300 elements of y never written"),
        (lambda x: copied(x, x.new_empty(300, 2)[:, 0], end=299).contiguous(), "1 of 300 elements of y never written"),
    ],
)
def test_misconduct_is_named(kernel, words):
    assert words in description(kernel)


@pytest.mark.parametrize(
    "kernel",
    [
        lambda x: [x.new_empty(64), copied(x, torch.empty_like(x))][1],
        lambda x: copied(x, x.new_empty(400))[:300],
        lambda x: copied(x, torch.empty_strided((300,), (3,), device=x.device)),
        lambda x: copied(x, torch.empty_like(x)).as_strided((300,), (1,), 0),
        lambda x: torch.add(x, 0, out=x.new_empty(0)),
        lambda x: torch.zeros_like(x).add_(x),
    ],
    ids=["scratch", "sliced", "strided", "by offset", "resized", "accumulated"],
)
def test_a_healthy_kernel_raises_no_alarm(kernel):
    assert run(kernel).verdict == "identical"


def test_guarded_tensors_are_aligned_and_strided_as_plain_ones():
    def kernel(x):
        turned = torch.empty_like(x.view(3, 100).T)
        assert turned.stride() == (1, 100) and turned.storage_offset() == 0
        assert x.data_ptr() % 64 == turned.data_ptr() % 64 == x.new_empty(3, dtype=torch.uint8).data_ptr() % 64 == 0
        return x

    assert run(kernel).verdict == "identical"


def test_a_fused_kernels_misconduct_blames_its_whole_region():
    model = parse("(float[300] x) => (float[300] y) { [in] a = Neg(x) [out] y = Neg(a) }")
    kernel = between("x", "y", lambda x: copied(x, torch.empty_like(x), end=1))
    found = compare(model, {"x": np.ones(300, np.float32)}, [kernel])
    assert found.first_divergent.region == ["in", "out"] and "never written" in found.first_divergent.description
    assert found.summary.startswith("1 wrong fused region;")


def test_misconduct_rules_out_a_pass_even_if_no_sample_is_inspected():
    found = run(lambda x: copied(x, torch.empty_like(x), end=301), inspect=0)
    assert found.verdict == "inconclusive" and "out of bounds" in found.summary


@pytest.mark.gpu
def test_an_autotuned_kernel_raises_no_alarm():
    tuned = triton.autotune([triton.Config({}, num_warps=warps) for warps in (2, 4)], key=[])(copy)

    def kernel(x):
        tuned[(1,)](x, y := torch.empty_like(x), 0, 300)
        return y

    assert run(kernel).verdict == "identical"
