"""ORT falls back to the CPU without a word. That must never pass as a run on what was asked for."""

import importlib.util

import onnx
import onnxruntime as ort
import pytest

import onnxval
from graphs import parse
from onnxval.load.model import load_model
from onnxval.providers import ProviderSpec, open_provider
from onnxval.providers.base import ProviderSettings
from onnxval.providers.local import local_provider
from onnxval.providers.ort.session import OrtSession
from onnxval.providers.ort.stored import StoredModel

MODEL = parse("(float[8] x) => (float[8] y) { y = Exp(x) }")


@pytest.mark.filterwarnings("ignore:Specified provider")
def test_a_provider_that_is_listed_but_does_not_start_is_unavailable(monkeypatch):
    monkeypatch.setattr(ort, "get_available_providers", lambda: ["RknpuExecutionProvider", "CPUExecutionProvider"])
    with pytest.raises(onnxval.ProviderError, match="cannot start") as raised:
        local_provider(ProviderSpec("rknpu"), ProviderSettings())
    assert raised.value.kind == "unavailable"


def test_a_provider_that_took_no_node_is_idle(tmp_path):
    onnx.save(MODEL, tmp_path / "m.onnx")
    stored = StoredModel.of(load_model(tmp_path / "m.onnx"), tmp_path / "m.onnx")
    with OrtSession(stored, ProviderSpec("cuda"), "CPUExecutionProvider", (), print) as session:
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
