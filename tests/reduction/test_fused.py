"""Recording and reducing a user's fused kernels."""

import runpy

import pytest

import onnxval
from fused import between
from graphs import normal, parse

NETWORK = """(float[6,4] x) => (float[24] y) {
    [first] a = Neg(x)
    [second] b = Abs(a)
    [shift] c = Add(b, w)
    [size] n = Size(c)
    [list] shape = Unsqueeze(n, axis)
    [flatten] d = Reshape(c, shape)
    [last] y = Tanh(d)
}"""
REGION = ["shift", "size", "list", "flatten"]
INPUTS = {"x": normal(6, 4)}
# The last kernel's results are right, and the others' tensors are cut away.
KERNELS = """
import torch
import triton
import triton.language as tl
import onnxval

for source, target, function in [("x", "a", torch.neg), ("a", "b", torch.abs)]:
    @onnxval.kernel(inputs=[source], outputs=[target])
    def healthy(x, function=function):
        return function(x)

@triton.jit
def clear(y, index):
    tl.store(y + index, 0)

@onnxval.kernel(inputs=["b", "w"], outputs=["d"])
def overruns(b, w):
    y = b.new_empty(24).copy_((b + w).flatten())
    clear[(1,)](y, 24)
    return y
"""


def network():
    return parse(NETWORK, w=normal(4, seed=1), axis=[0])


def test_a_write_out_of_bounds_is_reduced_to_its_region(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "kernels.py").write_text(KERNELS)
    reduction = onnxval.reduce(network(), "cpu,triton", INPUTS, kernels="kernels.py", output="bug")
    assert list(reduction.nodes) == REGION and reduction.shapes["b"] == ([6, 4], [6, 4])
    monkeypatch.chdir("bug")
    assert runpy.run_path("reproduce.py")["main"]() == 1
    assert "1 element past the end of its output d" in capsys.readouterr().out
    assert "triton:user=fitting" in reduction.command


@pytest.mark.parametrize("error", [0, 1e-3])
def test_a_recording_keeps_the_region(tmp_path, error):
    kernels = [between("b w", "c d", lambda b, w: (b + w + error, (b + w).flatten()))]
    onnxval.record(network(), "triton", tmp_path / "run", INPUTS, kernels=kernels)
    providers = ["cpu", f"recorded:{tmp_path / 'run'}"]
    (found,) = onnxval.compare(network(), providers).comparisons
    assert (found.faults, found.coverage.judged) == (REGION if error else [], 5)
    if error:
        reduction = onnxval.reduce(network(), providers, output=tmp_path / "bug")
        assert list(reduction.nodes) == REGION
