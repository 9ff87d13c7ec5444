"""Files as people really save them give the same result as clean ones, or a message that names the cause."""

import base64
import io
import json
import shutil
import zipfile
from pathlib import Path

import numpy as np
import onnx
import pytest
from PIL import Image

from graphs import normal, parse
from onnxval.load.recording import write_test_data_set

X = normal(2, 8)
APPLE_DOUBLE = b"\0\5\x16\7\0\2\0\0Mac OS X"
LFS = "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n"


def comparisons(command, options, providers="cpu,reference"):
    result = command(f"compare m.onnx --providers {providers} --json report.json {options}")
    assert result.exit_code in (0, 1), result.output
    return json.loads(Path("report.json").read_text())["comparisons"]


def polygraphy_inputs():
    content = io.BytesIO()
    np.save(content, X)
    return json.dumps([{"x": {"array": base64.b64encode(content.getvalue()).decode()}}], indent=1)


@pytest.mark.parametrize(
    ("name", "text", "options", "encoding"),
    [
        ("in.json", polygraphy_inputs(), "--inputs in.json", "utf-8-sig"),
        ("in.json", polygraphy_inputs(), "--inputs in.json", "utf-16"),
        ("a.py", "def load_data():  # é\n    yield {'x': [[0.3] * 8]}\n", "--data-loader-script a.py", "utf-8-sig"),
        ("a.py", "def f(o):  # é\n    return {'boxes': o['y'].reshape(-1, 4)}\n", "--detections a.py:f", "utf-8-sig"),
        (
            "a.py",
            "import onnxval  # é\n@onnxval.kernel('Neg')\ndef f(x):\n    return x\n",
            "--providers cpu,triton --kernels a.py",
            "utf-8-sig",
        ),
    ],
    ids=["json", "json from PowerShell", "loader", "detections", "kernels"],
)
def test_text_saved_on_windows(command, name, text, options, encoding):
    Path(name).write_text(text, "utf-8")
    clean = comparisons(command, options)
    Path(name).write_text(text, encoding, newline="\r\n")
    assert comparisons(command, options) == clean


@pytest.mark.parametrize("kind", ["npz", "json", "data set"])
def test_a_folder_copied_from_a_mac(command, kind):
    Path("in").mkdir()
    if kind == "npz":
        np.savez("in/0.npz", x=X)
    elif kind == "json":
        Path("in/0.json").write_text(polygraphy_inputs())
    else:
        write_test_data_set("in/test_data_set_0", {"x": X}, {})
    clean = comparisons(command, "--inputs in")
    for path in list(Path("in").rglob("*")):
        for stray in (f"._{path.name}", ".DS_Store", "Thumbs.db"):
            path.with_name(stray).write_bytes(APPLE_DOUBLE)
    shutil.copytree("in", "in/__MACOSX")
    assert comparisons(command, "--inputs in") == clean


def test_arrays_zipped_by_finder(command):
    np.savez("in.npz", x=X)
    clean = comparisons(command, "--inputs in.npz")
    with zipfile.ZipFile("in.npz", "a") as archive:
        archive.writestr("__MACOSX/._x.npy", APPLE_DOUBLE)
    assert comparisons(command, "--inputs in.npz") == clean


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("a.npz", "--inputs a.npz"),
        ("a.rec", "--inputs a.rec"),
        ("a.rec", "--providers cpu,recorded:a.rec"),
        ("a.json", "--providers cpu,recorded:a.json"),
        *((f"in/{name}", "--inputs in") for name in ("a.npy", "a.JPG", "0.json", "input_0.pb")),
    ],
)
def test_a_git_lfs_pointer_is_named_as_that(command, name, options):
    onnx.save(parse("(float[1,3,H,W] x) => (float[1,3,H,W] y) { y = Neg(x) }"), "m.onnx")
    Path("in").mkdir()
    Path(name).write_text(LFS)
    result = command(f"compare m.onnx --providers cpu,reference {options}")
    assert result.exit_code == 2 and f"{name} is a Git LFS pointer" in result.output


def test_a_sample_behind_a_dead_link_is_not_skipped(command):
    onnx.save(parse("(float[1,3,H,W] x) => (float[1,3,H,W] y) { y = Neg(x) }"), "m.onnx")
    Path("in").mkdir()
    Image.new("RGB", (32, 32)).save("in/1.png")
    Path("in/2.png").symlink_to("unmounted/2.png")
    result = command("compare m.onnx --providers cpu,reference --inputs in")
    assert result.exit_code == 2 and "cannot read in/2.png" in result.output
