import runpy
from pathlib import Path

import numpy as np
import onnx
import pytest
from click.testing import CliRunner

from graphs import normal, parse

SCRIPT = Path(__file__).parents[3] / "scripts" / "calibrate.py"


@pytest.mark.parametrize(("opset", "code", "words"), [(18, 0, "reference: Tanh 0."), (99, 1, "not compared")])
def test_only_a_comparison_that_was_made_passes(tmp_path, monkeypatch, opset, code, words):
    monkeypatch.setattr("logging.disable", lambda level: None)
    onnx.save(parse("(float[99] x) => (float[99] y) { y = Tanh(x) }", opset), tmp_path / "m.onnx")
    np.savez(tmp_path / "m.npz", x=normal(99))
    main = runpy.run_path(str(SCRIPT))["main"]
    result = CliRunner().invoke(main, [str(tmp_path / "m.onnx"), "--providers", "cpu,reference"])
    assert result.exit_code == code and words in result.output
