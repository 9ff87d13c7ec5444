import shlex

import onnx
import pytest
from click.testing import CliRunner

from graphs import parse
from onnxval.cli import main


@pytest.fixture
def command(tmp_path, monkeypatch):
    """Runs a command line in a folder that holds `m.onnx`."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("ONNXVAL_DEBUG", raising=False)
    text = "(float[N,8] x) => (float[N,8] y, float[N,8] z) { a = Exp(x)  b = Neg(a)  y = Tanh(b)  z = Sin(b) }"
    onnx.save(parse(text), "m.onnx")
    return lambda line: CliRunner().invoke(main, shlex.split(line), catch_exceptions=False)
