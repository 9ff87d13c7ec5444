"""The program ends without Python's usual teardown. Nothing may be lost or left behind by that."""

import os
import subprocess
import sys

import onnx
import pytest

from graphs import parse

LOADER = """
import numpy as np
log = open("loader.log", "w")

def load_data():
    log.write("never flushed")
    yield {"x": np.ones(4, np.float32)}
"""


@pytest.fixture
def program(tmp_path):
    (tmp_path / "scratch").mkdir()
    for name, op_type in (("m.onnx", "Neg"), ("twin.onnx", "Exp")):
        onnx.save(parse(f"(float[4] x) => (float[4] y) {{ y = {op_type}(x) }}"), tmp_path / name)
    environment = os.environ | {"TMPDIR": str(tmp_path / "scratch"), "ONNXVAL_DEBUG": "", "PYTHONUNBUFFERED": ""}
    return lambda line: subprocess.run(
        [sys.executable, "-m", "onnxval", *line.split()], cwd=tmp_path, env=environment, capture_output=True, text=True
    )


def test_the_output_and_exit_code_arrive_and_no_worker_folder_stays(program, tmp_path):
    done = program("compare m.onnx --against twin.onnx --providers cpu")
    assert (done.returncode, done.stderr) == (1, "")
    assert "Exp_0" in done.stdout
    assert not list((tmp_path / "scratch").glob("onnxval*"))


def test_a_file_that_a_data_loader_left_open_is_written(program, tmp_path):
    (tmp_path / "loader.py").write_text(LOADER)
    assert program("record m.onnx -o run.rec --data-loader-script loader.py").returncode == 0
    assert (tmp_path / "loader.log").read_text() == "never flushed"
