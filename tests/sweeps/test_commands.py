import importlib.util
import itertools
import json
import shlex

import numpy as np
import onnx
import pytest
from click.testing import CliRunner
from onnx.reference import ReferenceEvaluator

import onnxval
from onnxval.cli import main
from onnxval.errors import InputError
from onnxval.sweeps.sweep import sweep
from onnxval.views.matrix import render_matrix
from onnxval_models.detector import draw_scene
from onnxval_models.operators import OPERATORS, find_cases
from onnxval_ops.resize import resize

KERNELS = """
import onnxval
from onnxval_ops.roi_align import roi_align

@onnxval.kernel("RoiAlign")
def first_image_only(x, rois, batch_indices, **attributes):
    return roi_align(x, rois, 0 * batch_indices, **attributes)

@onnxval.kernel("TopK")
def unfinished(x, k, **attributes):
    raise NotImplementedError("not implemented yet")
"""


def run(*arguments):
    return CliRunner().invoke(main, [str(argument) for argument in arguments])


@pytest.fixture(scope="module")
def kernels(tmp_path_factory):
    path = tmp_path_factory.mktemp("my kernels") / "kernels.py"
    path.write_text(KERNELS)
    return path


def test_the_built_in_kernels_pass_a_case_of_every_family(tmp_path):
    names = [*list(OPERATORS)[:12], "Gemm", "MaxPool", "Softmax", "ReduceSum", "MicrosoftGelu", "Where"]
    selectors = [OPERATORS[name].cases[1].id for name in names]
    result = run("ops", *selectors, "--providers", "cpu,triton", "--json", tmp_path / "ops.json")
    report = json.loads((tmp_path / "ops.json").read_text())
    outcomes = {row["operator"]: row["outcome"] for row in report["results"]}
    assert result.exit_code == report["exit_code"] == 0, result.output
    assert outcomes.pop("TopK") == "unsupported"
    assert set(outcomes.values()) <= {"identical", "rounding"} and len(outcomes) == len(names) - 1
    assert all(name in result.output for name in names)


def test_a_failing_case_prints_a_command_that_replays_it(kernels):
    result = run("ops", "RoiAlign/*image*", "RoiAlign/spatial-scale", "--kernels", kernels)
    assert result.exit_code == 1
    assert "2 fault, 1 identical" in result.output
    command = next(line for line in result.output.splitlines() if "onnxval ops RoiAlign/second-image" in line)
    replay = run(*shlex.split(command)[1:])
    assert replay.exit_code == 1
    assert "1 of 1 cases fail" in replay.output


def test_a_kernel_that_raises_is_an_error_and_not_unsupported(kernels):
    result = run("ops", "TopK/largest", "--kernels", kernels)
    assert result.exit_code == 2
    assert "kernels.py:11" in result.output


def test_a_fault_of_the_reference_is_laid_at_its_door():
    # onnx.reference gives RoiAlign's opset 10 the half-pixel default of opset 16.
    result = run("ops", "RoiAlign/opset-10", "--providers", "reference,cpu")
    assert result.exit_code == 1
    assert "1 fault on reference" in result.output


def test_only_unsupported_cases_are_inconclusive():
    result = run("ops", "TopK/largest", "--providers", "cpu,triton")
    assert result.exit_code == 3
    assert "1 unsupported" in result.output


def test_a_mode_that_a_provider_refuses_is_unsupported():
    (case,) = find_cases("GridSample/bilinear-zeros")
    result = run("ops", case.id, "--providers", "cpu,reference")
    try:
        ReferenceEvaluator(case.model).run(None, case.inputs)
    except RuntimeError:  # before onnx 1.24 it knows only opset 20's names for the modes
        assert result.exit_code == 3 and "1 unsupported" in result.output
    else:
        assert result.exit_code == 0 and "unsupported" not in result.output


def test_exact_fails_rounding():
    arguments = "ops", "Resize/linear-half-pixel-down", "--providers", "cpu,reference"
    assert run(*arguments).exit_code == 0
    result = run(*arguments, "--exact")
    assert result.exit_code == 1
    assert "cpu,reference --exact" in result.output


def test_random_cases_are_listed_under_their_seeds():
    lines = run("ops", "topk", "--random", 2, "--seed", 7, "--list").output.splitlines()
    assert lines[-2:] == ["TopK/random-7", "TopK/random-8"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["ops", "Gather"], "choose from RoiAlign"),
        (["ops", "LayerNormalisation"], "did you mean LayerNormalization"),
        (["ops", "TopK", "--providers", "cpu"], "two or more"),
        (["ops", "TopK", "--providers", "cpu,cdua"], "unknown provider"),
        (["ops", "TopK", "--providers", "cpu,reference", "--kernels", "k.py"], "not among --providers"),
        (["build", "yolo"], "choose from detector"),
        (["build"], "name a model"),
    ],
)
def test_bad_input_exits_with_2(arguments, message):
    result = run(*arguments)
    assert result.exit_code == 2
    assert message in result.output


def test_kernels_that_no_case_calls_are_refused(kernels):
    result = run("ops", "Resize", "--kernels", kernels)
    assert result.exit_code == 2
    assert "none of these cases calls" in result.output


def test_a_file_is_swept_as_far_as_there_are_cases(tmp_path):
    @onnxval.kernel("Hardmax")
    @onnxval.kernel(inputs=["x"], outputs=["y"])
    def untested(x):
        raise AssertionError("a case has tensors of these names, but is not this kernel's model")

    report = sweep(kernels=[untested, onnxval.kernel("Neg")(lambda x: -x)])
    assert {(result.operator, result.outcome) for result in report.results} == {("Neg", "identical")}
    text = render_matrix(report)
    assert "2 of your kernels were not tested" in text and "no cases for Hardmax or the fused kernel untested" in text
    with pytest.raises(InputError, match="no cases for Hardmax or"):
        sweep(kernels=[untested])


def test_listing_a_files_cases(kernels):
    names = run("ops", "--kernels", kernels, "--list").output.split()
    assert {name.partition("/")[0] for name in names} == {"RoiAlign", "TopK"}


def test_an_idle_kernel_hides_neither_a_changed_result_nor_a_doubt():
    def rounded(x, roi, scales, sizes, **attributes):
        return resize(x.float(), roi, scales, sizes, **attributes).round().to(x.dtype)

    def flickers(x, calls=itertools.count()):  # noqa: B008
        return -x * (1.0001 if next(calls) == 0 else 1)

    report = sweep(["Resize/linear-uint8", "Neg/ordinary"], kernels={"Resize": rounded, "Neg": flickers})
    assert [result.outcome for result in report.results] == ["drift", "inconclusive"]


def test_build_writes_the_detector_with_its_scene(tmp_path):
    assert run("build", "detector", "--seed", 3, "-o", tmp_path / "new").exit_code == 0
    onnx.checker.check_model(tmp_path / "new" / "detector.onnx")
    assert np.array_equal(np.load(tmp_path / "new" / "detector.npz")["image"], draw_scene(3).image)


def test_build_prints_a_comparison_that_runs(tmp_path):
    result = run("build", "RoiAlign/second-image", "-o", tmp_path / "case.onnx")
    command = shlex.split(result.output.splitlines()[-1])
    assert run(*command[1:], "--providers", "cpu,reference").exit_code == 0


def test_the_demo_passes_the_healthy_detector_and_catches_the_wrong_kernel():
    result = run("demo")
    assert result.exit_code == 0, result.output
    healthy, broken = result.output.split("\n2. ")
    assert "all 5 detections match" in healthy and "FAULT" not in healthy
    assert "FAULT" in broken and "resize (Resize) on triton" in broken


def test_without_triton_the_demo_catches_a_wrong_twin(monkeypatch):
    find_spec = importlib.util.find_spec
    monkeypatch.setattr(
        "importlib.util.find_spec", lambda name, *rest: None if name == "triton" else find_spec(name, *rest)
    )
    result = run("demo")
    assert result.exit_code == 0 and "resize (Resize) in the second model" in result.output, result.output


def test_a_tie_that_float64_division_misses_is_a_flip():
    result = run("ops", "Resize/nearest-inexact-ties-round-prefer-ceil", "--providers", "cpu,reference")
    assert "1 flip" in result.output
    assert "6.5 on cpu, 6.5 on reference" in result.output


def test_with_one_working_provider_a_sweep_suggests_another_that_works(monkeypatch):
    monkeypatch.setattr("onnxval.sweeps.sweep.working_providers", lambda: ["cpu"])
    result = run("ops", "TopK")
    assert result.exit_code == 2 and "try cpu,reference" in result.output
