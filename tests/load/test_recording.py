import base64
import io
import json
import tracemalloc
import zipfile
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
import pytest
import safetensors.numpy
import torch

from graphs import parse
from onnxval.errors import InputError
from onnxval.load import recording_file
from onnxval.load.model import load_model
from onnxval.load.recording import RecordingWriter, model_hash, open_recording, write_test_data_set
from onnxval.load.samples import open_samples

# Written by `record` below when format 1 was new. Never write it again: it stands for users' old files.
FORMAT_1 = Path(__file__).parent / "fixtures" / "format-1.recording"
GRAPH = "(float[2] x) => (float[2] y) { h = Mul(x, w) y = LeakyRelu<alpha=0.1>(h) }"
X, W, Y = np.float32([1, -2]), np.float32([3, 4]), np.float32([3, -0.8])
VALUES = {
    "h": X * W,
    "__metadata__": np.float16([np.nan, -0.0, np.inf]),
    "../é/a:0\n": np.arange(6).reshape(2, 3).T,
    "bf16": np.array([[1.5, -2]], ml_dtypes.bfloat16),
    "float8": np.array(0.5, ml_dtypes.float8_e4m3fnuz),
    "int4": np.array([-8, 7, 1], ml_dtypes.int4),
    "complex": np.complex128([1 + 2j]),
    "bool": np.array([True, False]),
    "strings": np.array([["é", ""], ["a\0", "cat"]], object),
    "no strings": np.empty((0, 2), object),
    "scalar": np.array(2**63, np.uint64),
    "empty": np.empty((0, 4), np.float32),
    "empty bf16": np.empty((2, 0), ml_dtypes.bfloat16),
    "sequence": [X, [], [W]],
    "maps": [{1: 0.25, 2: 0.75}, {"cat": X}, {}],
    "none": None,
}


@pytest.fixture
def model():
    return load_model(parse(GRAPH, w=W))


def record(path, model):
    with RecordingWriter(path, model, "cuda:tf32=off", {"onnxruntime": "1.30.0"}) as writer:
        writer.set_meta("regions", [["Mul_0"]])
        for name, tensors in (("first", VALUES), ("second", {})):
            writer.begin_sample(name, {"x": X})
            for tensor, value in tensors.items():
                writer.add_tensor(tensor, value)
            writer.end_sample({"y": Y}, {"Mul_0": "cuda"})
    return path


def frozen(value):
    if isinstance(value, np.ndarray):
        return value.dtype, value.shape, value.tolist() if value.dtype == object else value.tobytes()
    if isinstance(value, dict):
        return {key: frozen(item) for key, item in value.items()}
    return [frozen(item) for item in value] if isinstance(value, list) else (type(value), value)


@pytest.mark.parametrize("old", [False, True])
def test_recording_opens_whole(model, tmp_path, old):
    path = FORMAT_1 if old else record(tmp_path / "run #1", model)
    recording = open_recording(path, model)
    assert (recording.label, recording.info) == ("cuda:tf32=off", {"onnxruntime": "1.30.0"})
    assert recording.meta == {"regions": [["Mul_0"]]}
    first, second = recording.samples
    assert (first.tensor_names, second.tensor_names) == (list(VALUES), [])
    assert frozen({name: first.tensor(name) for name in VALUES}) == frozen(VALUES)
    assert frozen([second.inputs(), second.outputs()]) == frozen([{"x": X}, {"y": Y}])
    assert second.placement == {"Mul_0": "cuda"}
    samples = list(open_samples(model, path))
    assert [sample.name for sample in samples] == ["first", "second"]
    assert frozen(samples[0].arrays) == frozen({"x": X})


def test_values_are_plain_safetensors():
    with zipfile.ZipFile(FORMAT_1) as archive:
        member = json.loads(archive.read("index.json"))["samples"][0]["outputs"]["y"]["file"]
        np.testing.assert_array_equal(safetensors.numpy.load(archive.read(member))["0"], Y)


def test_a_tensor_of_another_library_is_saved_as_an_array(model, tmp_path):
    with RecordingWriter(tmp_path / "run", model, "npu", {}) as writer:
        writer.begin_sample("a", {"x": X})
        writer.end_sample({"y": torch.from_numpy(Y)}, {})
    assert frozen(open_recording(tmp_path / "run", model).samples[0].outputs()) == frozen({"y": Y})


def test_writing_holds_few_tensors(model, tmp_path):
    tracemalloc.start()
    with RecordingWriter(tmp_path / "run", model, "cpu", {}) as writer:
        writer.begin_sample("a", {})
        for index in range(32):
            writer.add_tensor(str(index), np.zeros(2**20, np.uint8))
        writer.end_sample({}, {})
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 5 * 2**20


@pytest.mark.parametrize(
    ("failure", "raised"), [(KeyboardInterrupt(), KeyboardInterrupt), (OSError(28, "No space left"), InputError)]
)
def test_failed_write_keeps_the_old_file(model, tmp_path, failure, raised):
    (tmp_path / "run").write_text("old")
    with pytest.raises(raised), RecordingWriter(tmp_path / "run", model, "cpu", {}) as writer:
        writer.begin_sample("a", {"x": X})
        raise failure
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


@pytest.mark.parametrize("kept", [0, 10, 100, 3000, -1])
def test_cut_off_recording(model, tmp_path, kept):
    (tmp_path / "run").write_bytes(FORMAT_1.read_bytes()[:kept])
    with pytest.raises(InputError, match="cut off"):
        open_recording(tmp_path / "run", model)


def test_changed_value_is_noticed(model, tmp_path):
    (tmp_path / "run").write_bytes(FORMAT_1.read_bytes().replace(Y.tobytes(), W.tobytes()))
    with pytest.raises(InputError, match="damaged"):
        open_recording(tmp_path / "run", model).samples[0].outputs()


def test_newer_format(model, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(recording_file, "FORMAT", 2)
        record(tmp_path / "run", model)
    with pytest.raises(InputError, match="newer format 2"):
        open_recording(tmp_path / "run", model)


@pytest.mark.parametrize(
    "other",
    [
        parse(GRAPH, w=np.nextafter(W, 9)),
        parse(GRAPH, opset=15, w=W),
        parse(GRAPH.replace("0.1", "0.2"), w=W),
        parse(GRAPH.replace("Mul", "Add"), w=W),
    ],
)
def test_another_model(other):
    with pytest.raises(InputError, match="another model"):
        open_recording(FORMAT_1, load_model(other))


def test_hash_covers_external_data_but_not_its_place(model, tmp_path):
    proto = parse(GRAPH, w=W)
    proto.doc_string = "moved"
    onnx.save(proto, tmp_path / "m.onnx", save_as_external_data=True, location="weights", size_threshold=0)
    assert model_hash(load_model(tmp_path / "m.onnx")) == model_hash(model)
    (tmp_path / "weights").write_bytes(X.tobytes())
    assert model_hash(load_model(tmp_path / "m.onnx")) != model_hash(model)


def test_hash_covers_subgraphs():
    text = """(bool c) => (string y) { y = If(c) <
        then_branch = a () => (string t) { t = Constant<value=string {"%s"}>() },
        else_branch = b () => (string e) { e = Constant<value_string="e">() }> }"""
    hashes = [model_hash(load_model(parse(text % word))) for word in ("one", "one", "two")]
    assert hashes[0] == hashes[1] != hashes[2]


def test_expected_outputs_of_data_sets(model, tmp_path):
    write_test_data_set(tmp_path / "test_data_set_0", {"x": X}, {"y": Y})
    (sample,) = open_recording(tmp_path, model).samples
    assert frozen([sample.inputs(), sample.outputs()]) == frozen([{"x": X}, {"y": Y}])
    assert sample.tensor_names == []
    write_test_data_set(tmp_path / "test_data_set_1", {"x": X}, {})
    with pytest.raises(InputError, match="no expected outputs"):
        open_recording(tmp_path, model)


def test_data_set_with_a_sequence(tmp_path):
    model = load_model(parse("(seq(float[2]) x) => (seq(float[2]) y) { y = Identity(x) }"))
    write_test_data_set(tmp_path / "set", {"x": [X, W]}, {"y": []})
    (sample,) = open_recording(tmp_path / "set", model).samples
    assert frozen([sample.inputs(), sample.outputs()]) == frozen([{"x": [X, W]}, {"y": []}])


def polygraphy_array(array):
    file = io.BytesIO()
    np.save(file, array)
    return {"array": base64.b64encode(file.getvalue()).decode(), "polygraphy_class": "ndarray"}


def save_polygraphy(path, **runners):
    def result(arrays):
        return {"outputs": {name: {"values": polygraphy_array(array)} for name, array in arrays.items()}}

    runs = [[f"{name}-runner-N0-01/02/26-11:51:49", list(map(result, runs))] for name, runs in runners.items()]
    path.write_text(json.dumps({"lst": runs, "polygraphy_class": "RunResults"}))
    return path


def test_polygraphy_inputs(model, tmp_path):
    feeds = [{"x": polygraphy_array(X)}, {"x": polygraphy_array(W)}]
    (tmp_path / "inputs.json").write_text(json.dumps(feeds))
    for index, feed in enumerate(feeds):
        (tmp_path / f"{index:010}.json").write_text(json.dumps(feed))
    for path in (tmp_path, tmp_path / "inputs.json"):
        assert frozen([sample.arrays for sample in open_samples(model, path)]) == frozen([{"x": X}, {"x": W}])


def test_polygraphy_folder_with_and_without_tensors(model, tmp_path):
    save_polygraphy(tmp_path / "0000000000.json", trt=[{"h": X * W, "y": Y}])
    save_polygraphy(tmp_path / "0000000001.json", trt=[{"y": X}])
    recording = open_recording(tmp_path, model)
    first, second = recording.samples
    assert (recording.label, first.inputs(), first.tensor_names, second.tensor_names) == ("trt", None, ["h", "y"], [])
    assert frozen([first.outputs(), second.outputs(), first.tensor("h")]) == frozen([{"y": Y}, {"y": X}, X * W])


def test_polygraphy_runner_is_chosen_not_guessed(model, tmp_path):
    path = save_polygraphy(tmp_path / "outputs.json", onnxrt=[{"y": Y}], trt=[{"y": X}, {"y": W}])
    for choice in ("1", "TRT"):
        samples = open_recording(f"{path}#{choice}", model).samples
        assert frozen([sample.outputs()["y"] for sample in samples]) == frozen([X, W])
    for choice, message in (("", r"several runners.*#0 onnxrt.*#1 trt"), ("#2", "no runner #2"), ("#tf", "no runner")):
        with pytest.raises(InputError, match=message):
            open_recording(f"{path}{choice}", model)


def test_polygraphy_refusals(model, tmp_path):
    path = save_polygraphy(tmp_path / "a.json", trt=[{"logits": Y}])
    with pytest.raises(InputError, match="lacks the output 'y'"):
        open_recording(path, model)
    with pytest.raises(InputError, match="outputs, not its inputs"):
        list(open_samples(model, path))
    path.write_text(path.read_text()[:50])
    with pytest.raises(InputError, match="cut off"):
        open_recording(path, model)
    path.write_text(json.dumps([{"x": {"tensor": "", "polygraphy_class": "Tensor"}}]))
    with pytest.raises(InputError, match="pickled"):
        list(open_samples(model, path))
    with pytest.raises(InputError, match="--save-outputs"):
        open_recording(path, model)
