"""The command, the folder and the script."""

import json

import numpy as np
import onnx
import pytest
from click.testing import CliRunner
from onnxruntime.transformers.float16 import convert_float_to_float16

import onnxval
from fusions import graph
from graphs import normal, parse
from onnxval.cli import main
from onnxval.reduction import reproducer

NETWORK = """(float[1,8,8,8] x) => (float[1,8,8,8] y) {
    [first] a = Conv<pads=[1,1,1,1]>(x, v)
    [relu] b = Abs(a)
    [copy] u = Identity(w)
    [middle] c = Conv(b, u)
    [last] y = LeakyRelu<alpha=0.1>(c)
}"""
INPUTS = {"x": normal(1, 8, 8, 8)}
KERNEL = """
import onnxval
from slopes import ERROR

@onnxval.kernel("LeakyRelu")
def leaky(x, *, alpha):
    return x.where(x > 0, x * (alpha + ERROR))
"""


def network(error=0.0, text=NETWORK):
    weights = normal(8, 8, 1, 1, seed=2)
    weights[5, 3] += error
    return parse(text, v=normal(8, 8, 3, 3, seed=1) / 8, w=weights)


def reduce_twin(folder, twin=None, original=None):
    return onnxval.reduce(original or network(), "cpu", INPUTS, against=twin or network(0.5), output=folder)


def weight(path):
    return onnx.numpy_helper.to_array(onnx.load(path).graph.initializer[0])


def command(*words):
    return CliRunner().invoke(main, list(map(str, words)))


@pytest.fixture
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(network(), "model.onnx")
    onnx.save(network(0.5), "twin.onnx")
    np.savez("inputs.npz", **INPUTS)
    return ["model.onnx", "--inputs", "inputs.npz"]


def test_a_twin_reduces_to_its_one_wrong_weight(tmp_path, files, run_script, monkeypatch):
    done = command("reduce", *files, "--providers", "cpu", "--against", "twin.onnx", "-o", "out")
    assert done.exit_code == 0 and "to 1 of 5 nodes" in done.output
    assert (weight("out/twin.onnx") - weight("out/model.onnx")).ravel() == pytest.approx([0.5])
    assert run_script(tmp_path / "out").returncode == 1

    monkeypatch.chdir("out")
    judge = json.loads((tmp_path / "out/reduction.json").read_text())["command"]
    again = command(*judge.split()[1:])
    assert again.exit_code == 1 and "middle (Conv) in the second model" in again.output

    (tmp_path / "out/twin.onnx").write_bytes((tmp_path / "out/model.onnx").read_bytes())
    assert run_script(tmp_path / "out").returncode == 0
    (tmp_path / "out/twin.onnx").write_bytes(b"")
    assert run_script(tmp_path / "out").returncode == 2


def test_a_twin_may_rename_its_tensors_and_change_an_attribute(tmp_path):
    text = NETWORK.replace("alpha=0.1", "alpha=0.2").replace(" c = ", " other = ").replace("(c)", "(other)")
    assert reduce_twin(tmp_path, network(text=text)).nodes == {"last": "LeakyRelu"}


def test_a_float16_twin_keeps_each_side_in_its_type(tmp_path, run_script):
    assert reduce_twin(tmp_path, convert_float_to_float16(network(0.5))).nodes == {"middle": "Conv"}
    assert (weight(tmp_path / "model.onnx").dtype, weight(tmp_path / "twin.onnx").dtype) == (np.float32, np.float16)
    assert run_script(tmp_path).returncode == 1


def test_a_kernel_file_travels_with_its_neighbours_and_needs_no_onnxval(tmp_path, files, run_script):
    (tmp_path / "mine.py").write_text(KERNEL)
    (tmp_path / "slopes.py").write_text("ERROR = 0.01")
    done = command("reduce", *files, "--providers", "cpu,triton", "--kernels", "mine.py", "-o", "out")
    assert done.exit_code == 0 and "last (LeakyRelu) on triton" in done.output
    (tmp_path / "slopes.py").unlink()
    assert run_script(tmp_path / "out", without=["onnx", "onnxval"]).returncode == 1
    (tmp_path / "out/kernels/slopes.py").write_text("ERROR = 0")
    assert run_script(tmp_path / "out", without=["onnx", "onnxval"]).returncode == 0


def test_a_recorded_fault_is_cut_out_and_said_to_be_unchecked(tmp_path, run_script):
    model, inputs = graph("[suspect] y = Exp(x)", normal(4))
    onnx.save(model, tmp_path / "model.onnx")
    path, kernels = tmp_path / "run.safetensors", {"Exp": lambda x: x.exp() + 1}
    onnxval.record(tmp_path / "model.onnx", provider="triton", output=path, inputs=inputs, kernels=kernels)
    result = onnxval.reduce(tmp_path / "model.onnx", ["cpu", f"recorded:{path}"], output=tmp_path / "out")
    assert (result.nodes, result.command) == ({"suspect": "Exp"}, None)
    assert "neither shrunk nor checked" in result.notes[0]
    assert "saved outputs are used" in run_script(tmp_path / "out").stdout


def test_names_stay_text(tmp_path, files, run_script):
    name = "\"\"\"'''\\\n\x1b[2J[bold]{0}); print('ran' + 'away') # é"
    for path, model in (("model.onnx", network()), ("twin.onnx", network(0.5))):
        middle, last = model.graph.node[-2:]
        middle.name = middle.output[0] = last.input[0] = name
        onnx.save(model, path)
    done = command("reduce", *files, "--providers", "cpu", "--against", "twin.onnx", "-o", "out")
    script = run_script(tmp_path / "out")
    assert (done.exit_code, script.returncode) == (0, 1)
    assert "\x1b" not in done.output + script.stdout and "ranaway" not in script.stdout


def test_agreement_writes_nothing(tmp_path, files):
    done = command("reduce", *files, "--providers", "cpu", "--against", "model.onnx", "-o", "out")
    assert (done.exit_code, (tmp_path / "out").exists()) == (3, False)
    assert "nothing to reduce" in done.output


def test_only_an_earlier_reduction_is_replaced(tmp_path):
    folder = tmp_path / "out"
    reduce_twin(folder)
    reduce_twin(folder, network(2))
    assert (weight(folder / "twin.onnx") - weight(folder / "model.onnx")).ravel() == pytest.approx([2])
    assert list(tmp_path.iterdir()) == [folder]
    with pytest.raises(onnxval.InputError, match="being read"):
        reduce_twin(folder, original=folder / "model.onnx")
    (folder / "notes.txt").write_text("mine")
    with pytest.raises(onnxval.InputError, match=r"holds notes\.txt"):
        reduce_twin(folder)
    with pytest.raises(onnxval.InputError, match="is a file"):
        reduce_twin(folder / "notes.txt")
    (folder / "notes.txt").unlink()
    (folder / "reduction.json").unlink()
    with pytest.raises(onnxval.InputError, match="no earlier reduction wrote"):
        reduce_twin(folder)


def test_a_full_disk_leaves_the_earlier_reduction_whole(tmp_path, monkeypatch):
    def contents():
        return {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}

    def full(*arguments):
        raise OSError(28, "No space left on device")

    reduce_twin(tmp_path / "out")
    before = contents()
    monkeypatch.setattr(reproducer, "write_test_data_set", full)
    with pytest.raises(onnxval.InputError, match="No space left"):
        reduce_twin(tmp_path / "out", network(2))
    assert contents() == before
