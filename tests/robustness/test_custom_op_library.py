"""`--custom-op-library`, with a library built from twice.c."""

import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

import onnxval
from graphs import parse

pytestmark = pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
MODEL = parse("(float[8] x) => (float[8] y) { a = Neg(x)  b = local.Twice(a)  y = Tanh(b) }")


@pytest.fixture(scope="module")
def libraries(tmp_path_factory):
    path = tmp_path_factory.mktemp("library") / "mes opérateurs.so"
    subprocess.run(["cc", "-shared", "-fPIC", "-o", path, Path(__file__).with_name("twice.c")], check=True)
    return [path]


def test_every_provider_that_uses_ort_gets_the_library(libraries, tmp_path):
    onnxval.record(MODEL, "cpu", tmp_path / "run", custom_op_libraries=libraries)
    providers = ["cpu", "cpu:opt=none", "triton", f"recorded:{tmp_path / 'run'}"]
    report = onnxval.compare(MODEL, providers, custom_op_libraries=libraries)
    assert report.exit_code == 0
    # The library cannot vouch for itself, so its node agrees without being judged.
    assert [(each.nodes[1].status, each.coverage.agreed) for each in report.comparisons] == [("unjudged", 1)] * 3


def test_a_wrong_node_after_the_custom_one_is_blamed_alone(libraries):
    kernels = {"Tanh": lambda x: x.tanh() * 1.001}
    report = onnxval.compare(MODEL, "cpu,triton", kernels=kernels, custom_op_libraries=libraries)
    assert report.comparisons[0].faults == ["Tanh_2"]


def test_a_wrong_kernel_for_the_custom_operator_is_blamed(libraries):
    kernels = {"local.Twice": lambda x: x * 2.01}
    report = onnxval.compare(MODEL, "cpu,triton", kernels=kernels, custom_op_libraries=libraries)
    assert report.comparisons[0].faults == ["Twice_1"]


def test_a_crash_in_the_library_is_found_at_its_node(libraries):
    inputs = {"x": np.full(8, np.nan, np.float32)}
    failure = onnxval.compare(MODEL, "cpu,cpu:opt=none", inputs, custom_op_libraries=libraries).comparisons[0].failure
    assert (failure.provider, failure.kind, failure.node) == ("cpu", "crash", "Twice_1")
