"""Blame: the wrong node, on the right side, with its cause and cure."""

import importlib.util
import itertools
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import onnxval
from graphs import normal, parse
from onnxval.experiments.minimise import minimise
from onnxval.load.model import load_model
from onnxval.load.recording_file import RecordingWriter

CHAIN = """(float[16,64] x) => (float[16,64] y) {
    [product] a = MatMul(x, w)
    [squash] b = Tanh(a)
    [scale] y = Mul(b, x)
}"""
X, W = normal(16, 64), normal(64, 64, seed=1) / 8


def chain():
    return parse(CHAIN, w=W)


def test_every_planted_fault_is_blamed_on_its_own_node():
    spec = importlib.util.spec_from_file_location("plant", Path(__file__).parents[2] / "scripts" / "plant_faults.py")
    script = sys.modules["plant"] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(script)
    model, inputs = script.ladder(seed=0)
    trials = list(script.measure(load_model(model), inputs, seed=0))
    assert {kind for kind, _, _ in trials} == {*script.FAULTS, "none", "two at once"}
    assert [blamed for _, _, blamed in trials] == [planted for _, planted, _ in trials]


@pytest.mark.parametrize("providers", [["cpu", "triton"], ["triton", "cpu"]])
def test_the_wrong_side_is_blamed_even_if_it_is_the_reference(providers):
    report = onnxval.compare(chain(), providers, {"x": X}, kernels={"Tanh": lambda x: x.tanh() * 1.0001})
    found = report.comparisons[0]
    assert (found.faults, found.first_divergent.provider, report.exit_code) == (["squash"], "triton", 1)
    assert [node.status for node in found.nodes][1:] == ["fault", "inherited"]
    assert (found.cure.provider, found.heat_map.tensor) == ("triton:cpu=squash", "b")


def test_the_cure_is_a_provider_that_passes():
    kernels = {"Tanh": lambda x: x.tanh() * 2}
    cure = onnxval.compare(chain(), ["cpu", "triton"], {"x": X}, kernels=kernels).comparisons[0].cure
    cured = onnxval.compare(chain(), ["cpu", cure.provider], {"x": X}, kernels=kernels)
    assert (cured.exit_code, cured.comparisons[0].nodes[1].ran_on) == (0, "cpu")


def test_a_kernel_that_varies_is_nondeterminism():
    calls = itertools.count(1)
    kernels = {"Tanh": lambda x: x.tanh() + next(calls)}
    found = onnxval.compare(chain(), ["cpu", "triton"], {"x": X}, kernels=kernels, repeat=2).comparisons[0]
    assert (found.first_divergent.node, found.first_divergent.cause) == ("squash", "nondeterminism")


def test_the_node_that_makes_a_nan_is_named_and_not_the_one_that_passes_it_on():
    model = parse("(float[4] x) => (float[4] y) { [root] a = Sqrt(x) [after] y = Exp(a) }")
    found = onnxval.compare(model, ["cpu", "triton"], {"x": np.float32([-1, 1, 2, 3])}).comparisons[0]
    assert found.faults == []
    assert "on cpu and triton, the first node to make a NaN or infinity is root" in found.notes


def test_amplified_rounding_is_drift():
    model = parse(
        "(float[64] x) => (float[64] y) { [source] a = Exp(x) b = Mul(a, big) y = Sin(b) }", big=np.float32(1e7)
    )
    kernels = {"Exp": lambda x: torch.nextafter(x.exp(), x * 0)}
    found = onnxval.compare(model, ["cpu", "triton"], {"x": X[0]}, kernels=kernels).comparisons[0]
    assert (found.verdict, found.first_divergent.node, found.first_divergent.cause) == ("drift", "source", "amplified")


def as_tf32(x):
    return ((x.view(np.uint32) + 0x1000) & 0xFFFFE000).view(np.float32)


@pytest.mark.parametrize(
    ("provider", "gain", "verdict", "cause"),
    [("cuda", 1, "precision", "tf32"), ("cuda:tf32=off", 1, "fault", "kernel"), ("cuda", 1.02, "fault", "kernel")],
)
def test_tf32_excuses_only_its_own_error_on_a_provider_that_uses_it(tmp_path, provider, gain, verdict, cause):
    a = as_tf32(X) @ as_tf32(W) * np.float32(gain)
    with RecordingWriter(tmp_path / "run", load_model(chain()), provider, {}) as writer:
        writer.set_meta("provider", provider)
        writer.begin_sample("one", {"x": X})
        for name, value in {"a": a, "b": np.tanh(a), "y": np.tanh(a) * X}.items():
            writer.add_tensor(name, value)
        writer.end_sample({"y": np.tanh(a) * X}, {})
    found = onnxval.compare(chain(), ["cpu", f"recorded:{tmp_path / 'run'}"]).comparisons[0]
    first = found.first_divergent
    assert (found.verdict, first.node, first.cause, first.confirmed) == (verdict, "product", cause, False)


@pytest.mark.cuda
def test_tf32_is_confirmed_by_a_run_with_it_off():
    default, off = onnxval.compare(chain(), ["cpu", "cuda", "cuda:tf32=off"], {"x": X}).comparisons
    assert (default.verdict, default.first_divergent.cause, default.first_divergent.confirmed) == (
        "precision",
        "tf32",
        True,
    )
    assert off.verdict == "rounding"


@pytest.mark.parametrize("needed", [{"a"}, {"z"}, {"c", "k", "x"}])
def test_the_smallest_set_of_passes_is_found(needed):
    assert set(minimise("abcdefghijklmnopqrstuvwxyz", lambda chosen: needed <= set(chosen))) == needed


def test_no_set_is_named_if_all_do_not_help():
    assert minimise("abc", lambda chosen: False) is None


@pytest.mark.parametrize("providers", ["cpu,triton", "triton,cpu"])
def test_the_first_difference_inside_a_fused_region_is_its_first_node(providers):
    text = "(float[1,32,8,8] x) => (float[1,32,6,6] y) { [conv] a = Conv(x, w) [relu] y = Relu(a) }"
    found = onnxval.compare(parse(text, w=normal(32, 32, 3, 3)), providers).comparisons[0]
    assert (found.verdict, found.first_difference) == ("rounding", "conv")
