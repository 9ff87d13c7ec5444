"""From `onnxval record` to a verdict."""

import base64
import io
import json
import zipfile
from pathlib import Path

import numpy as np
import onnx
import pytest

import onnxval
from graphs import normal, parse
from onnxval.load.recording import write_test_data_set

WRONG = {"Neg": lambda x: x * -1.5}


def judge(command, recording, options=""):
    result = command(f"compare m.onnx --providers 'cpu,recorded:{recording}' --json report.json {options}")
    return result.exit_code, json.loads(Path("report.json").read_text())["comparisons"][0]


def tensors(x, gain=1):
    a = np.exp(x)
    return {"a": a, "b": -a * gain, "y": np.tanh(-a * gain), "z": np.sin(-a * gain)}


def test_the_printed_command_judges_the_recording(command):
    recorded = command("record m.onnx -o 'my run.rec' --iterations 3 --input-shapes x:[5,8]")
    result = command(recorded.output.partition("judge it with: onnxval ")[2])
    assert result.exit_code == 0 and "IDENTICAL" in result.output and "0 of 3 changed" in result.output


def test_a_wrong_kernel_is_found_at_the_same_node_as_live(command):
    live = onnxval.compare("m.onnx", "cpu,triton", kernels=WRONG).comparisons[0]
    onnxval.record("m.onnx", "triton", "run.rec", kernels=WRONG)
    code, found = judge(command, "run.rec")
    assert (code, found["faults"]) == (1, live.faults)
    assert found["first_divergent"]["node"] == live.first_divergent.node == "Neg_1"
    assert found["first_divergent"]["provider"] == "recorded:run.rec"
    assert live.first_divergent.confirmed and not found["first_divergent"]["confirmed"]


@pytest.mark.parametrize(("kernels", "expected"), [(None, 0), (WRONG, 1)])
def test_with_outputs_only_nodes_are_unjudged_but_results_are_gated(command, kernels, expected):
    onnxval.record("m.onnx", "triton", "run.rec", kernels=kernels, outputs_only=True)
    code, found = judge(command, "run.rec")
    assert code == expected and not found["faults"]
    assert {node["status"] for node in found["nodes"]} == {"unjudged"}


def test_a_kernel_that_never_ran_is_still_inconclusive_when_recorded(command):
    onnxval.record("m.onnx", "triton", "run.rec", kernels={"Resize": lambda x: x})
    assert judge(command, "run.rec")[0] == 3


def test_refusals(command):
    command("record m.onnx -o run.rec")
    onnx.save(parse("(float[N,8] x) => (float[N,8] y) { y = Exp(x) }"), "other.onnx")
    Path("cut.rec").write_bytes(Path("run.rec").read_bytes()[:-200])
    with zipfile.ZipFile("new.rec", "w") as archive:
        archive.writestr("onnxval-recording.json", '{"format": 99}')
    np.save("x.npy", normal(1, 8))
    for line, cause in {
        "compare other.onnx --providers cpu,recorded:run.rec": "a recording of another model",
        "compare m.onnx --providers cpu,recorded:cut.rec": "cut off",
        "compare m.onnx --providers cpu,recorded:new.rec": "newer format 99",
        "compare m.onnx --providers cpu,recorded:run.rec --inputs x.npy": "no run on these inputs",
        "compare m.onnx --providers cpu,recorded:run.rec --json run.rec": "one of the files to read",
        "compare m.onnx --providers recorded:run.rec --repeat 2": "nothing to be compared with",
        "record m.onnx -o m.onnx": "the model itself",
        "record m.onnx -o two.rec --provider cpu,triton": "one provider",
    }.items():
        result = command(line)
        assert result.exit_code == 2 and cause in result.output, line


@pytest.mark.parametrize(("gain", "verdict"), [(1, "rounding"), (2, "drift")])
def test_expected_outputs_of_a_test_data_set(command, gain, verdict):
    x = normal(16, 8)
    outputs = {name: tensors(x, gain)[name] for name in "yz"}
    write_test_data_set(Path("test_data_set_0"), {"x": x}, outputs)
    assert judge(command, "test_data_set_0")[1]["verdict"] == verdict


def test_polygraphy_outputs_with_every_tensor_name_the_wrong_node(command):
    def saved(array):
        content = io.BytesIO()
        np.save(content, array)
        return {"array": base64.b64encode(content.getvalue()).decode(), "polygraphy_class": "ndarray"}

    x = normal(16, 8)
    lazy = {name: {"values": saved(a), "polygraphy_class": "LazyArray"} for name, a in tensors(x, 2).items()}
    iteration = {"outputs": lazy, "polygraphy_class": "IterationResult"}
    Path("in.json").write_text(json.dumps([{"x": saved(x)}]))
    Path("out.json").write_text(json.dumps({"lst": [["trt-runner", [iteration]]], "polygraphy_class": "RunResults"}))
    assert judge(command, "out.json", "--load-inputs in.json")[1]["faults"] == ["Neg_1"]
    assert "holds no inputs" in command("compare m.onnx --providers cpu,recorded:out.json").output
