"""Runtimes from other packages, and runtimes that can only run a model."""

import tomllib
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort
import pytest

import onnxval
from graphs import normal, parse
from onnxval.runtimes import SimpleRuntime
from onnxval.testing import assert_conforms
from onnxval.workers.availability import check_providers
from scripted import Scripted

EXAMPLE = Path(__file__).parents[2] / "examples" / "opencv_runtime"
MODEL = parse(
    """(float[1, 4, 8, 8] x) => (float[1, 4, 8, 8] y) {
        [first] a = Conv<pads=[1, 1, 1, 1]>(x, w)  [norm] b = BatchNormalization(a, s, s, s, s)  [squash] c = Tanh(b)
        [second] d = Conv<pads=[1, 1, 1, 1]>(c, w)  [last] y = Relu(d) }""",
    w=normal(4, 4, 3, 3) / 4,
    s=np.abs(normal(4)) + 1,
)
INPUTS = {"x": normal(1, 4, 8, 8, seed=1)}


class Wrapped(SimpleRuntime):
    """ORT with its fusions, seen only from outside."""

    def edit(self, model):
        pass

    def compile(self, model):
        self.edit(model)
        options = ort.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = 1, 4
        session = ort.InferenceSession(model.SerializeToString(), options)
        return lambda inputs: session.run(None, inputs)


def compare(kind):
    return onnxval.compare(MODEL, [Scripted(), kind("mine", {})], INPUTS).comparisons[0]


def test_a_runtime_that_fuses_is_judged_between_its_fusions():
    found = compare(Wrapped)
    assert (found.verdict, found.coverage.judged) == ("rounding", 5)
    assert "norm" in found.nodes[0].region and "second" not in found.nodes[0].region


def test_a_wrong_kernel_is_found_at_its_node():
    class WrongTanh(Wrapped):
        def edit(self, model):
            model.graph.node[2].op_type = "Softsign"

    found = compare(WrongTanh)
    assert (found.faults, found.first_divergent.cause, found.first_divergent.confirmed) == (["squash"], "kernel", True)


def test_a_fault_that_an_output_would_hide_is_found_and_laid_on_the_fusion():
    class WrongFusion(Wrapped):
        def edit(self, model):
            if "a" not in [each.name for each in model.graph.output]:
                model.graph.node[2].input[0] = "a"

    found = compare(WrongFusion)
    assert (found.verdict, found.first_divergent.cause, found.cure.provider) == ("fault", "optimizer", "mine:fuse=off")
    assert "norm" in found.faults and "second" not in found.faults


def test_a_failure_is_pinned_on_its_node():
    class NoTanh(Wrapped):
        def compile(self, model):
            has_tanh, run = any(node.op_type == "Tanh" for node in model.graph.node), super().compile(model)
            return lambda inputs: 1 / 0 if has_tanh else run(inputs)

    failure = compare(NoTanh).failure
    assert (failure.node, "ZeroDivisionError" in failure.message) == ("squash", True)


def test_conformance_names_what_is_amiss():
    class Halved(Wrapped):
        def compile(self, model):
            run = super().compile(model)
            return lambda inputs: [each.astype(np.float16).astype(np.float32) for each in run(inputs)]

    class Stale(Wrapped):
        def compile(self, model):
            run, results = super().compile(model), []
            return lambda inputs: results.append(run(inputs)) or results[0]

    assert_conforms(Wrapped)
    with pytest.raises(AssertionError, match="computed in float16, which the runtime does not declare"):
        assert_conforms(Halved)
    with pytest.raises(AssertionError, match="is the same for other inputs"):
        assert_conforms(Stale)


def test_the_example_is_found_by_its_entry_point_and_a_broken_plug_in_is_explained(tmp_path, monkeypatch):
    entries = tomllib.loads((EXAMPLE / "pyproject.toml").read_text())["project"]["entry-points"]["onnxval.runtimes"]
    lines = [f"{name} = {value}" for name, value in (entries | {"broken": "no_such_module:Runtime"}).items()]
    (installed := tmp_path / "plug-1.dist-info").mkdir()
    (installed / "METADATA").write_text("Name: plug\nVersion: 1\n")
    (installed / "entry_points.txt").write_text("\n".join(["[onnxval.runtimes]", *lines]))
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.syspath_prepend(EXAMPLE)
    assert_conforms("opencv")
    assert "No module named 'no_such_module'" in check_providers(["broken"])[0].problem
    with pytest.raises(onnxval.InputError, match="did you mean opencv"):
        onnxval.compare(MODEL, "cpu,opencvv")


def test_the_options_of_a_runtime_built_by_hand_are_checked():
    assert Wrapped("mine", {"precision": "float16"}).precision == "f16"
    with pytest.raises(onnxval.InputError, match="unknown option 'fuze'"):
        Wrapped("mine", {"fuze": "off"})


def test_a_runtime_that_answers_in_float64_is_judged_as_float32():
    class Wide(Wrapped):
        def compile(self, model):
            run = super().compile(model)
            return lambda inputs: [each.astype(np.float64) for each in run(inputs)]

    found = compare(Wide)
    assert (found.verdict, found.coverage.judged) == ("rounding", 5)


def test_a_node_is_not_judged_on_another_compiled_copys_rounding():
    """The memory allows two tensors in a copy. The results survive the other rounding; the Sub's output does not."""

    class RoundsOtherwiseOnceCut(Wrapped):
        def edit(self, model):
            if "a" in [each.name for each in model.graph.output]:
                model.graph.node[1].output[0] = "usual"
                model.graph.node.insert(2, onnx.helper.make_node("Mul", ["usual", "one_ulp_more"], ["b"]))

    text = "(float[1024] x) => (float[1024] y) { a = Neg(x)  b = Exp(a)  c = Sub(b, nearly)  y = Sign(c) }"
    model = parse(text, nearly=np.float32(0.36), one_ulp_more=np.float32(1 + 2**-23))
    sides, inputs = [Scripted(), RoundsOtherwiseOnceCut("mine", {})], {"x": np.ones(1024, np.float32)}
    found = onnxval.compare(model, sides, inputs, memory=40_000).comparisons[0]
    assert (found.faults, found.coverage.judged) == ([], 4)
