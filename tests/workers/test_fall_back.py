"""ORT falls back to the CPU without a word. That must never pass as a run on what was asked for."""

import importlib.util

import onnxruntime as ort
import pytest

import onnxval
from graphs import parse
from onnxval.load.model import load_model
from onnxval.runtimes import Provider, parse_provider
from onnxval.runtimes.ort.runtime import OrtCuda
from onnxval.workers import open_provider

MODEL = parse("(float[8] x) => (float[8] y) { y = Exp(x) }")


@pytest.mark.filterwarnings("ignore:Specified provider")
def test_a_provider_that_is_listed_but_does_not_start_is_unavailable(monkeypatch):
    monkeypatch.setattr(ort, "get_available_providers", lambda: ["RknpuExecutionProvider", "CPUExecutionProvider"])
    with pytest.raises(onnxval.ProviderError, match="cannot start") as raised:
        Provider(parse_provider("rknpu"))
    assert raised.value.kind == "unavailable"


def test_a_provider_that_took_no_node_is_idle(monkeypatch):
    monkeypatch.setattr(OrtCuda, "execution_provider", "CPUExecutionProvider")
    with parse_provider("cuda").load(load_model(MODEL)) as session:
        assert session.placement() == {"Exp_0": "cpu"}
        assert "no node ran on cuda" in session.idle_reason()


@pytest.fixture
def without_triton(monkeypatch):
    find_spec = importlib.util.find_spec
    monkeypatch.setattr(
        importlib.util, "find_spec", lambda name, *rest: (name != "triton" and find_spec(name, *rest)) or None
    )


def test_a_missing_triton_is_explained(without_triton):
    with pytest.raises(onnxval.ProviderError, match="Triton is not installed") as raised:
        open_provider("triton", kernels={})
    assert raised.value.kind == "unavailable"
