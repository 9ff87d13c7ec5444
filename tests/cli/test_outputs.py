"""No output destroys an input or another output, and a path may hold any character."""

import shlex
from pathlib import Path

import numpy as np
import onnx
import pytest
from PIL import Image

from graphs import normal, parse
from onnxval.runtimes.registry import split_providers

COMPARE = "compare --providers cpu,cpu"


@pytest.fixture
def files(command):
    model = parse("(float[1,3,8,8] x) => (float[1,3,8,8] y) { y = Mul(x, w) }", w=normal(1, 3, 8, 8))
    onnx.save(model, "big.onnx", save_as_external_data=True, location="weights.bin", size_threshold=0)
    for folder in ("arrays", "photos", "labels"):
        Path(folder).mkdir()
    np.savez("arrays/a.npz", x=normal(2, 8))
    Image.new("RGB", (8, 8)).save("photos/a.png")
    Path("labels/a.txt").write_text("0 0.5 0.5 0.1 0.1")
    Path("link.json").symlink_to("arrays/a.npz")
    Path("rows.json").write_text("[[1, 2, 3, 4, 5, 6, 7, 8]]")
    Path("helper.py").write_text("import json\nrows = lambda: json.load(open('rows.json'))\n")
    Path("loader.py").write_text("from helper import rows\ndef load_data():\n    yield {'x': rows()}\n")


def contents():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file() and path.suffix != ".pyc"}


@pytest.mark.parametrize(
    "line",
    [
        f"{COMPARE} big.onnx --json weights.bin",
        f"{COMPARE} m.onnx --inputs arrays --html arrays/../arrays/a.npz",
        f"{COMPARE} m.onnx --inputs arrays --junit link.json",
        f"{COMPARE} m.onnx --data-loader-script loader.py:load_data --markdown loader.py",
        f"{COMPARE} m.onnx --data-loader-script loader.py --json helper.py",
        f"{COMPARE} m.onnx --data-loader-script loader.py --json rows.json",
        f"{COMPARE} m.onnx --detections loader.py:load_data --json loader.py",
        f"{COMPARE} big.onnx --inputs photos --labels labels --json labels/a.txt",
        "record big.onnx -o weights.bin",
        "record m.onnx --inputs arrays -o arrays/a.npz",
        "record m.onnx --data-loader-script loader.py -o loader.py",
        "preprocess loader.py:load_data --recipe rgb --images photos --json photos/a.png",
        "preprocess loader.py:load_data --recipe rgb --model big.onnx --json weights.bin",
        "ops Resize --kernels loader.py --json helper.py",
    ],
)
def test_a_file_that_is_read_is_not_written(command, files, line):
    before = contents()
    result = command(line)
    assert result.exit_code == 2 and "is one of the files to read" in result.output
    assert contents() == before


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("--json x --html ./x", "given for two outputs"),
        ("--junit x --markdown x/y.md", "given for two outputs"),
        ("--json x --checkpoint x", "given for two outputs"),
        ("--json m.onnx/report.json", "cannot write m.onnx/report.json"),
        ("--checkpoint m.onnx", "cannot write m.onnx/"),
        (f"--json {'x' * 300}", "too long"),
    ],
)
def test_an_output_that_cannot_be_written_is_found_before_the_run(command, options, cause):
    result = command(f"{COMPARE} absent.onnx {options}")
    assert result.exit_code == 2 and cause in result.output


def test_a_report_may_lie_among_the_inputs_and_replace_an_earlier_one(command, files):
    line = f"{COMPARE} m.onnx --inputs arrays --json arrays/r.json --junit new/r.xml --markdown r.md"
    assert [command(line).exit_code for _ in range(2)] == [0, 0]
    assert Path("new/r.xml").is_file() and "passes" in Path("r.md").read_text()


@pytest.mark.parametrize("name", ["a,b:c.rec", "1,cpu", "x,triton:y/run #1.rec"])
def test_the_printed_command_runs_whatever_the_paths(command, name):
    Path("m.onnx").rename("-m,1:2.onnx")
    recorded = command(f"record ./-m,1:2.onnx -o {shlex.quote(name)}")
    result = command(recorded.output.partition("judge it with: onnxval ")[2])
    assert result.exit_code == 0 and f"recorded:{name}" in result.output
    assert split_providers(f"recorded:{name},cpu:opt=none") == [f"recorded:{name}", "cpu:opt=none"]


def test_a_missing_recording_is_named_whole(command):
    result = command("compare m.onnx --providers recorded:a,b.rec,cpu")
    assert result.exit_code == 2 and "a,b.rec" in result.output


def test_scripts_may_lie_behind_commas_and_colons(command):
    Path("a,b:c").mkdir()
    Path("a,b:c/l:1.py").write_text(
        "def load_data():\n    yield {'x': [[0.5] * 8]}\nboxes = lambda o: {'boxes': o['y'].reshape(-1, 4)}"
    )
    for options in ("--data-loader-script a,b:c/l:1.py", "--detections a,b:c/l:1.py:boxes"):
        assert command(f"{COMPARE} m.onnx {options}").exit_code == 0
