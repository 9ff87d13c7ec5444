"""examples/fused_kernel, inside the built-in detector."""

import runpy
import sys
from pathlib import Path

import pytest

import onnxval
from onnxval.views.terminal import print_report
from onnxval_models.detector import build_detector, draw_scene

FOLDER = Path(__file__).parents[1] / "examples" / "fused_kernel"
REGION = ["to_nchw", "to_float", "resize", "to_unit_range", "subtract_mean", "divide_by_std"]


@pytest.fixture
def kernels(monkeypatch):
    """As functions, which spares the test a worker for each file."""
    monkeypatch.syspath_prepend(FOLDER)
    yield lambda name: [runpy.run_path(str(FOLDER / name))["preprocess"]]
    sys.modules.pop("preprocess_kernel", None)


def test_the_fused_kernel_is_right(kernels):
    report = onnxval.compare(
        build_detector(), "cpu,triton", draw_scene(0).inputs, kernels=kernels("preprocess_kernel.py")
    )
    (found,) = report.comparisons
    assert report.exit_code == 0 and found.detections.matched == 5
    assert [node.name for node in found.nodes if node.ran_on == "user"] == REGION


def test_the_wrong_mask_is_named(kernels, capsys):
    inputs = draw_scene(0).inputs
    report = onnxval.compare(build_detector(), "cpu,triton", inputs, kernels=kernels("wrong_mask.py"), explain=False)
    (found,) = report.comparisons
    assert found.faults == REGION
    assert "wrote out of bounds: 128 elements past the end of its output" in found.first_divergent.description
    print_report(report)
    assert "your fused kernel on triton, in place of to_nchw, to_float" in capsys.readouterr().out
