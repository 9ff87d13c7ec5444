"""`python=PATH`, old versions of ONNX Runtime, and the check on `cpu=NODE`."""

import contextlib
import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort
import pytest

import onnxval
import reported
from graphs import normal, parse
from onnxval.errors import InputError, ProviderError
from onnxval.load.model import load_model
from onnxval.runtimes import Provider, parse_provider
from onnxval.runtimes.ort.engine import logged_placement
from onnxval.runtimes.ort.placement import check_moved
from onnxval.workers import open_provider
from scripted import Scripted


def environment(folder, *modules):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder], check=True)
    (packages,) = folder.glob("lib/*/site-packages")
    for home in (Path(module.__file__).parent for module in modules):
        for each in home.parent.glob(f"{home.name}*"):
            (packages / each.name).symlink_to(each)
    return folder


@pytest.fixture(scope="module")
def bare(tmp_path_factory):
    return environment(tmp_path_factory.mktemp("bare"), np, ort)


def test_a_fault_is_found_and_reproduced_in_an_environment_with_only_ort_and_numpy(bare, tmp_path):
    model, inputs = reported.pad_maxpool_fusion()[:2]
    sides = ["cpu:opt=none", f"cpu:python={bare}"]
    first = onnxval.compare(model, sides, inputs).comparisons[0].first_divergent
    assert (first.provider, first.cause, first.optimizers) == (sides[1], "optimizer", ["Pad_Fusion"])
    onnxval.reduce(model, sides, inputs, output=tmp_path / "repro")
    ran = subprocess.run([sys.executable, tmp_path / "repro/reproduce.py"], capture_output=True, text=True)
    assert ran.returncode == 1 and f"running with '{bare}/bin/python'" in ran.stdout


def test_scalars_empty_tensors_strings_and_sequences_make_the_trip(bare):
    model = parse(
        """(float x, float[0, 2] none, string[2] words)
        => (float y, float[0, 2] empty, string[2] same, seq(float) both) {
            y = Neg(x)  empty = Neg(none)  same = Identity(words)  both = SequenceConstruct(y, x) }"""
    )
    inputs = {"x": np.array(2, np.float32), "none": normal(0, 2), "words": np.array(["é", "b"], object)}
    with Provider(parse_provider(f"cpu:python={bare}/bin/python")).load(load_model(model)) as session:
        y, empty, same, both = session.run(inputs).values()
    assert (y.shape, y, empty.shape, same.tolist(), both) == ((), -2, (0, 2), ["é", "b"], [-2, 2])


def test_an_environment_that_cannot_serve_is_explained(tmp_path):
    with pytest.raises(InputError, match="neither a Python interpreter nor"):
        Provider(parse_provider(f"cpu:python={tmp_path}"))
    with pytest.raises(ProviderError, match="No module named 'onnxruntime'") as raised:
        Provider(parse_provider(f"cpu:python={environment(tmp_path, np)}"))
    assert raised.value.kind == "unavailable"


def test_an_ort_that_cannot_list_its_placement_or_find_external_data_is_still_judged(monkeypatch, tmp_path):
    owner = next(each for each in ort.InferenceSession.__mro__ if "get_provider_graph_assignment_info" in vars(each))
    monkeypatch.delattr(owner, "get_provider_graph_assignment_info")
    monkeypatch.setattr(ort, "__version__", "1.17.3")
    monkeypatch.setattr(type(runtime := parse_provider("cpu")), "needs_worker", False)
    model = parse("(float[2, 64] x) => (float[2, 64] y) { a = MatMul(x, w) y = Tanh(a) }", w=normal(64, 64))
    onnx.save(model, tmp_path / "model.onnx", save_as_external_data=True)
    here = os.getcwd()
    (found,) = onnxval.compare(tmp_path / "model.onnx", [runtime, Scripted()]).comparisons
    assert (found.coverage.judged, [node.reference_ran_on for node in found.nodes]) == (2, ["cpu", "cpu"])
    assert os.getcwd() == here


def test_a_split_placement_is_read_from_the_log():
    texts = [
        "Node placements",
        " Node(s) placed on [CUDAExecutionProvider]. Number of nodes: 1",
        "  Conv (stem (0))",
        " Node(s) placed on [CPUExecutionProvider]. Number of nodes: 1",
        "  Gather (pick)",
    ]
    lines = [f"[V:onnxruntime:, session_state.cc:1152 VerifyEachNodeIsAssignedToAnEp] {text}" for text in texts]
    assert logged_placement(lines) == [("stem (0)", "CUDAExecutionProvider"), ("pick", "CPUExecutionProvider")]


def test_a_node_that_did_not_move_or_moved_along_is_an_error():
    check_moved(["a1"], {"a1": "cpu", "b": "cpu", "a2": "cuda"})
    with pytest.raises(ProviderError, match="kept it on cuda"):
        check_moved(["a1"], {"a1": "cuda"})
    with pytest.raises(ProviderError, match="also moved a10 "):
        check_moved(["a1"], {"a1": "cpu", "a10": "cpu"})
    assert parse_provider("cuda").with_nodes_on_cpu(["a1"], ["a1", "a10", "a2"]).nodes_on_cpu == ["a1", "a10"]
    with pytest.raises(InputError, match="';'"):
        parse_provider("cuda:cpu=a;b")
    with pytest.raises(InputError, match="no node called '/head/Conv'"):
        parse_provider("cuda:cpu=/head/Conv").check(load_model(parse("(float x) => (float y) { y = Neg(x) }")))


@pytest.mark.skipif(sys.platform != "linux", reason="finds the process through /proc")
def test_a_crash_in_the_other_environment_is_a_crash_of_that_side_which_then_starts_again(bare):
    model, inputs = load_model(parse("(float[2] x) => (float[2] y) { y = Neg(x) }")), {"x": normal(2)}
    with open_provider(f"cpu:python={bare}") as provider, provider.load(model) as session:
        worker = provider.worker().pid
        for status in Path("/proc").glob("[0-9]*/status"):
            with contextlib.suppress(OSError):
                if f"PPid:\t{worker}\n" in status.read_text():
                    os.kill(int(status.parent.name), signal.SIGABRT)
        with pytest.raises(ProviderError, match=r"crashed \(SIGABRT\)"):
            session.run(inputs)
        assert (session.run(inputs)["y"] == -inputs["x"]).all()
