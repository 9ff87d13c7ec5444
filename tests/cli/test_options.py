import json
from pathlib import Path

import numpy as np
import onnx
import pytest

from graphs import parse

TWO = "compare m.onnx --providers cpu,reference --input-shapes x:64x8"


@pytest.mark.parametrize(
    ("options", "code"),
    [
        ("", 0),
        ("--exact", 1),
        ("--atol 1e-3", 0),
        ("--atol 1e-12", 1),
        ("--atol y:1e-3 z:1e-3", 0),
        ("--atol 1e-3 y:1e-12", 1),
        ("--atol 1e-12 --atol y:1e-3 z:1e-3", 0),
        ("--atol 0 --rtol y:1e-3 z:1e-2", 0),
    ],
)
def test_the_gate_sets_the_exit_code(command, options, code):
    assert command(f"{TWO} {options}").exit_code == code


def test_exact_passes_the_same_bits(command):
    assert command("compare m.onnx --providers cpu,cpu --exact").exit_code == 0


@pytest.mark.parametrize(
    "line",
    [
        "m.onnx --providers 'CPU, Reference'",
        "m.onnx --providers cpu, reference",
        "--providers CPUExecutionProvider reference m.onnx",
        "--providers cpu,reference --val-range x:[0,1] --input-shapes x:[3,8] m.onnx",
    ],
)
def test_spellings(command, line):
    assert command(f"compare {line} --json report.json").exit_code == 0
    assert list(json.loads(Path("report.json").read_text())["providers"]) == ["cpu", "reference"]


def test_all_nan_is_inconclusive(command):
    np.save("nan.npy", np.full((2, 8), np.nan, np.float32))
    result = command("compare m.onnx --providers cpu,reference --inputs nan.npy")
    assert result.exit_code == 3 and "all outputs are NaN" in result.output


def test_a_triton_run_that_fell_back_entirely_is_inconclusive(command):
    onnx.save(parse("(string[2] x) => (string[2] y) { y = StringConcat(x, x) }", 20), "text.onnx")
    np.save("text.npy", np.array(["a", "b"]))
    result = command("compare text.onnx --providers cpu,triton --inputs text.npy")
    assert result.exit_code == 3 and "no node ran on triton" in result.output


def test_providers_says_what_works(command):
    rows = {line.split()[0]: line for line in command("providers").output.splitlines()}
    assert all(" yes " in rows[name] for name in ("cpu", "triton", "reference"))
    assert " yes " in rows["cuda"] or "onnxruntime-gpu" in rows["cuda"]
