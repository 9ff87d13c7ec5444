"""`onnxval repair`, and the splice of float32 nodes into a twin on which it rests."""

import json

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime as ort
import pytest
from click.testing import CliRunner
from onnxruntime.transformers.onnx_model import OnnxModel

import onnxval
from converted import FEATURES, half, head, normalised, pictures, quantized
from graphs import normal, parse
from onnxval.cli import main
from onnxval.experiments.minimise import pruned
from onnxval.load.model import load_model
from onnxval.pairing.conversion import Conversion
from onnxval.pairing.splice import keeping
from onnxval.repairs import measuring
from onnxval.runtimes.ort.float16 import with_stated_rounding

OVERFLOWING = ["square", "variance", "deviation"]


@pytest.fixture(autouse=True)
def _brief_timing(monkeypatch):
    monkeypatch.setattr(measuring, "_MOST_RUNS", 0)


def run(model, inputs):
    session = ort.InferenceSession(model.SerializeToString(), providers=["CPUExecutionProvider"])
    types = {each.name: np.float16 if "16" in each.type else np.float32 for each in session.get_inputs()}
    return session.run(None, {name: value.astype(types[name]) for name, value in inputs.items()})[0]


@pytest.mark.parametrize("form", ["QDQ", "QOperator", "dynamic", "float16"])
def test_any_nodes_can_be_put_back_and_all_of_them_give_the_original(tmp_path, form):
    twins = {"float16": lambda: half(head(), keep_io_types=True), "dynamic": lambda: quantized(head(), tmp_path)}
    twin = twins.get(form, lambda: quantized(head(), tmp_path, FEATURES, form))()
    original, twin = load_model(head()), load_model(twin)
    conversion = Conversion(original, twin)
    names, expected = list(conversion.parts), run(head(), FEATURES)
    assert {"stem", "box_head", "score_head"} <= set(names)
    for kept in ([], names[::2], names[1::2], *([name] for name in names)):
        spliced = ir.to_proto(keeping(conversion, kept).onnx)
        onnx.checker.check_model(spliced, full_check=True)
        np.testing.assert_allclose(run(spliced, FEATURES), expected, atol=12)
    np.testing.assert_array_equal(run(ir.to_proto(keeping(conversion, names).onnx), FEATURES), expected)
    assert ir.to_proto(original.onnx) == ir.to_proto(load_model(head()).onnx)


def test_an_overflow_is_repaired_from_the_command_line(tmp_path):
    onnx.save(normalised(), model := tmp_path / "model.onnx")
    (folder := tmp_path / "data").mkdir()
    for index, sample in enumerate(pictures(250, 250, 250)):
        np.savez(folder / f"{index}.npz", **sample)
    before, output, record = model.read_bytes(), tmp_path / "out.onnx", tmp_path / "out.json"
    arguments = ["repair", model, "--to", "float16", "--inputs", folder, "-o", output, "--json", record]
    result = CliRunner().invoke(main, list(map(str, arguments)))
    assert result.exit_code == 0, result.output
    assert f"node_block_list={OVERFLOWING}" in result.output and "square overflows" in result.output
    found = json.loads(record.read_text())
    assert (found["kept"], found["minimal"], found["plain"]["holds"]) == (OVERFLOWING, True, False)
    assert (found["searched"]["samples"], found["held_out"]["samples"]) == (["0.npz", "2.npz"], ["1.npz"])
    assert list(found["figures"]) == ["float32", "plain", "repaired"]
    assert {file.name for file in tmp_path.iterdir()} == {"model.onnx", "data", "out.onnx", "out.json"}
    assert model.read_bytes() == before
    by_ort = OnnxModel(normalised())
    by_ort.convert_float_to_float16(use_symbolic_shape_infer=False, **found["tool_options"])
    for twin in (output, by_ort.model):
        assert onnxval.compare(model, "cpu:float16=true", pictures(250), against=twin).verdict == "precision"


def test_a_shared_scale_is_repaired_and_orts_quantizer_takes_the_list(tmp_path):
    gate = {"detections": "none", "atol": 0.1, "rtol": 0.05}
    found = onnxval.repair(head(), inputs=FEATURES, to="int8", output=tmp_path / "out.onnx", **gate)
    assert (found.kept, found.held_out, found.exit_code) == (["both", "flat"], None, 0)
    by_ort = quantized(head(), tmp_path, FEATURES, nodes_to_exclude=found.tool_options["nodes_to_exclude"])
    for twin in (onnx.load(found.output), by_ort):
        np.testing.assert_allclose(run(twin, FEATURES), run(head(), FEATURES), atol=0.1, rtol=0.05)


def test_a_small_error_that_matters_is_found_by_its_effect(tmp_path):
    text = """(float[64] x) => (float[64] y) {
        [a] a = Tanh(x)  [shift] b = Add(a, offset)  [back] c = Sub(b, offset)  [d] d = Sin(c)  [e] y = Atan(d)
    }"""
    model = parse(text, offset=np.float32(1000))
    found = onnxval.repair(model, inputs={"x": normal(64)}, against=half(model), output=tmp_path / "out.onnx")
    assert (found.kept, found.minimal) == (["shift", "back"], True)
    assert onnx.load(found.output).graph.input[0].type.tensor_type.elem_type == onnx.TensorProto.FLOAT16


def test_a_failure_on_held_out_samples_is_learnt_from(tmp_path):
    found = onnxval.repair(normalised(), inputs=pictures(1, 250, 1, 1), to="float16", output=tmp_path / "out.onnx")
    assert (found.kept, len(found.held_out.samples), found.held_out.holds) == (OVERFLOWING, 1, True)
    assert set(found.searched.samples).isdisjoint(found.held_out.samples) and "earlier answer" in found.notes[0]


@pytest.mark.parametrize(
    ("inputs", "gate", "reason"),
    [(pictures(1, 250), {}, "held-out"), (pictures(1), {"atol": 1e-6}, "short of float32")],
)
def test_nothing_is_written_unless_it_holds(tmp_path, inputs, gate, reason):
    (output := tmp_path / "out.onnx").write_text("earlier")
    found = onnxval.repair(normalised(), inputs=inputs, to="float16", output=output, **gate)
    assert (found.exit_code, reason in found.summary, output.read_text()) == (1, True, "earlier")


def test_a_tensor_that_two_float32_operators_read_is_cast_once(tmp_path):
    model = parse("(float[8] x) => (float[8] y) { a = Tanh(x)  low = Min(a, x)  high = Max(a, x)  y = Add(low, high) }")
    found = onnxval.repair(model, inputs={"x": normal(8)}, to="float16", output=tmp_path / "out.onnx")
    assert (found.exit_code, found.kept, found.trials) == (0, [], 1)
    onnx.checker.check_model(found.output, full_check=True)


def test_after_a_failure_the_search_leaves_a_margin(tmp_path):
    """One of the four searched samples would be allowed to change by the user's gate, but not by the stricter one."""
    inputs = pictures(1, 250, 1, 1, 1)
    found = onnxval.repair(normalised(), inputs=inputs, to="float16", output=tmp_path / "out.onnx", max_changed=0.3)
    assert (found.kept, found.minimal, found.searched.gates[0].limit) == (OVERFLOWING, False, 0.3)


def test_bad_requests_are_refused(tmp_path):
    onnx.save(normalised(), model := tmp_path / "model.onnx")
    output = tmp_path / "out.onnx"
    for message, source, options in [
        ("either --to", model, {"output": output}),
        ("files to read", model, {"output": model, "to": "int8"}),
        ("half precision already", half(normalised()), {"output": output, "to": "int8"}),
        ("nothing to repair", model, {"output": output, "against": normalised()}),
    ]:
        with pytest.raises(onnxval.InputError, match=message):
            onnxval.repair(source, **options)
    assert not output.exists()


def test_pruning_drops_an_item_that_only_a_dropped_one_needed():
    assert pruned(range(20), lambda kept: {3, 11} <= set(kept) and (5 not in kept or 17 in kept)) == [3, 11]


def test_float16_stays_true_past_an_operator_that_only_ort_knows(tmp_path):
    text = """(float[8] x) => (float[8] y) {
        [gelu] g = com.microsoft.Gelu(x)  [square] s = Mul(g, g)  [root] r = Sqrt(s)  [y] y = Neg(r)
    }"""
    inputs = {"x": np.linspace(300, 400, 8, dtype=np.float32)}
    found = onnxval.repair(parse(text), inputs=inputs, to="float16", output=tmp_path / "out.onnx")
    assert (found.kept, found.nodes) == (["square", "root"], 4)


def test_true_float16_refuses_a_tensor_of_unknown_type():
    model = parse("(float16[8] x) => (float16[8] y) { a = local.Mine(x)  y = Neg(a) }")
    with pytest.raises(onnxval.ProviderError, match="type of 'a'"):
        with_stated_rounding(model)


def test_a_node_can_be_put_back_behind_a_split_of_integers(tmp_path):
    text = (
        "(float[2,8] x) => (float[2,4] y) { [s] s = Sigmoid(x)  [halves] a, b = Split<axis=1>(s)  [y] y = Add(a, b) }"
    )
    model, inputs = parse(text, opset=13), {"x": normal(2, 8)}
    conversion = Conversion(load_model(model), load_model(quantized(model, tmp_path, inputs, "QOperator")))
    for kept in (["y"], ["halves"], list(conversion.parts)):
        np.testing.assert_allclose(
            run(ir.to_proto(keeping(conversion, kept).onnx), inputs), run(model, inputs), atol=0.02
        )


def test_a_twins_float16_output_is_named_when_nothing_holds(tmp_path):
    model = parse("(float[8] x) => (float[8] y) { a = Exp(x)  y = Mul(a, k) }", k=np.float32(6e4))
    found = onnxval.repair(model, inputs={"x": normal(8)}, against=half(model), output=tmp_path / "out.onnx")
    assert found.exit_code == 1 and "(x, y) stay float16" in found.summary


def test_names_that_orts_tools_cannot_find_are_flagged(tmp_path):
    model = parse("(float[8] x) => (float[8] y) { s = Mul(x, x)  [root] r = Sqrt(s)  y = Neg(r) }")
    found = onnxval.repair(model, inputs={"x": normal(8) * 1000}, to="float16", output=tmp_path / "out.onnx")
    assert found.kept == ["Mul_0", "root"] and "made up the name of Mul_0, so" in found.notes[0]


def test_samples_without_detections_prove_nothing(tmp_path):
    options = {"detections": "yolov8", "score_threshold": 0.9999, "output": tmp_path / "out.onnx"}
    with pytest.raises(onnxval.InputError, match="any detection"):
        onnxval.repair(head(), inputs=FEATURES, to="int8", **options)
