"""What cannot be used gets a short message that names the cause, and exit 2."""

import json
import os
from pathlib import Path

import numpy as np
import onnx
import pytest

from graphs import normal, parse

IO = "(float[2,8] x) => (float[2,8] y)"


@pytest.fixture
def bad_files(command):
    Path("cut.onnx").write_bytes(Path("m.onnx").read_bytes()[:60])
    onnx.save(parse(IO + "{ y = Nope(x) }"), "operator.onnx")
    onnx.save(parse(IO + "{ y = local.Mine(x) }"), "custom.onnx")
    onnx.save(parse(IO + "{ y = Relu(x) }", opset=99), "future.onnx")
    newer = parse(IO + "{ y = Relu(x) }")
    newer.ir_version = 99
    onnx.save(newer, "format.onnx")
    onnx.save(parse(IO + "{ y = Add(x, w) }", w=np.int64(1)), "types.onnx")
    onnx.save(parse("(float[N,8] x) => (float[?] y) { a = Exp(x)  y = Reshape(a, s) }", s=[5]), "reshape.onnx")
    np.savez("name.npz", image=normal(2, 8), mask=normal(2))
    np.savez("shape.npz", x=normal(2, 7))
    np.savez("type.npz", x=np.full((2, 8), "a"))
    os.mkfifo("pipe")


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("absent.onnx", "absent.onnx: No such file"),
        ("cut.onnx", "truncated"),
        ("operator.onnx", "No Op registered for Nope"),
        ("custom.onnx", "--custom-op-library"),
        ("future.onnx", "upgrade onnxruntime"),
        ("format.onnx", "upgrade onnxruntime"),
        ("types.onnx", "bound to different types"),
        ("reshape.onnx", "the node 'Reshape_1' (Reshape) failed"),
        ("m.onnx --against absent.onnx", "absent.onnx"),
        ("m.onnx --inputs name.npz", "lacks the input 'x'"),
        ("m.onnx --inputs shape.npz", "[2,7]"),
        ("m.onnx --inputs type.npz", "string"),
        ("m.onnx --providers cpu,cdua", "did you mean cuda?"),
        ("m.onnx --providers cpu,trt", "did you mean tensorrt?"),
        ("m.onnx --providers cpu,rknpu", "built without RknpuExecutionProvider"),
        ("m.onnx --providers cpu", "name a second provider"),
        ("m.onnx --providers cpu,cpu:fast=1", "unknown option 'fast'"),
        ("m.onnx --providers cpu,cpu:opt=max", "none, basic, extended, all"),
        ("m.onnx --providers cpu,cpu:threads=99999999999", "whole number up to"),
        ("m.onnx --providers cpu,cpu:disable=GeluFusoin", "did you mean GeluFusion"),
        ("m.onnx --providers cpu,triton:cpu=absent", "no node called 'absent'"),
        ("m.onnx --providers cpu,triton --kernels absent.py", "absent.py"),
        ("m.onnx --kernels m.onnx", "not among --providers"),
        ("m.onnx --custom-op-library absent.so", "absent.so"),
        ("m.onnx --memory lots", "512MB"),
        ("m.onnx --timeout inf", "--timeout"),
        ("m.onnx --atol w:1", "outputs are y, z"),
        ("m.onnx --json m.onnx", "one of the files to read"),
        ("m.onnx --json pipe", "not a file"),
    ],
)
def test_the_cause_is_named(command, bad_files, line, cause):
    result = command(f"compare --providers cpu,cpu:opt=none {line}")
    assert result.exit_code == 2
    assert cause in result.output
    assert len(result.output) < 700 and "internal error" not in result.output


def test_a_missing_provider_does_not_cost_the_others_their_results(command):
    result = command("compare m.onnx --providers cpu,rknpu,cpu:opt=none --json report.json")
    assert result.exit_code == 2
    assert [each["verdict"] for each in json.loads(Path("report.json").read_text())["comparisons"]] == [
        "error",
        "identical",
    ]


def test_a_bug_of_our_own_is_not_taken_for_a_difference(command, monkeypatch):
    monkeypatch.setattr("onnxval.load.samples.fit_inputs", lambda *_, **__: 1 / 0)
    result = command("compare m.onnx")
    assert result.exit_code == 2 and "internal error, ZeroDivisionError" in result.output


@pytest.mark.parametrize(("operator", "code"), [("Tanh", 0), ("Reshape", 2), ("Unknown", 2)])
def test_names_from_a_model_reach_the_terminal_and_the_page_as_text(command, capfd, operator, code):
    name = "\x1b[2J[red]<img src=x>"
    model = parse(IO + ("{ y = Reshape(x, s) }" if operator == "Reshape" else f"{{ y = {operator}(x) }}"), s=[5])
    (node,) = model.graph.node
    node.name = name
    node.input[0] = model.graph.input[0].name = f"{name} in"
    node.output[0] = model.graph.output[0].name = f"{name} out"
    onnx.save(model, "names.onnx")
    result = command("compare names.onnx --providers cpu,reference -v --html page.html")
    page = Path("page.html").read_text("utf-8")
    assert result.exit_code == code and r"\x1b[2J[red]<img src=x>" in result.output
    assert "\x1b" not in result.output + page + "".join(capfd.readouterr()) and "<img src=x" not in page
