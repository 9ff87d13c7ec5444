import os

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from onnx import helper

import onnxval
from graphs import normal, parse
from onnxval.errors import InputError
from onnxval.load.limits import MAX_NESTING
from onnxval.load.model import load_model

IO = "(float[2,64] x) => (float[2,64] y)"
HEADER = '<domain: "local", opset_import: ["": 18, "local": 1]>'
LFS = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n"


def save_with_data(folder, location="weights"):
    folder.mkdir(exist_ok=True)
    path = folder / "m.onnx"
    model = parse(IO + "{ [product] y = MatMul(x, w) }", w=normal(64, 64))
    onnx.save(model, path, save_as_external_data=True, location="weights")
    model.graph.initializer[0].external_data[0].value = location
    path.write_bytes(model.SerializeToString())
    return path


def nested(depth):
    model = parse("(bool c) => (bool y) { y = Not(c) }")
    graph = model.graph
    for level in range(depth):
        node = graph.node.add(op_type="If", input=["c"], output=[f"v{level}"])
        graph = node.attribute.add(name="then_branch", type=onnx.AttributeProto.GRAPH).g
        graph.name = "branch"
    return model


def test_unnamed_nodes_are_named_by_position_without_clashing():
    model = load_model(parse(IO + "{ a = Exp(x)  [Exp_0] b = Neg(a)  y = Tanh(b) }"))
    assert [node.name for node in model.graph] == ["Exp_0_", "Exp_0", "Tanh_2"]


@pytest.mark.parametrize("convert", [lambda proto: proto, ir.from_proto])
def test_the_callers_model_is_left_alone(convert):
    model = convert(parse(IO + "{ y = local.F(x) }" + HEADER + "F (a) => (b) { b = Exp(a) }"))
    before = str(model)
    assert [node.op_type for node in load_model(model).graph] == ["Exp"]
    assert str(model) == before


def test_a_wrong_node_inside_nested_functions_is_named_by_its_calls():
    functions = f"""{HEADER} Outer <slope> (a) => (b, spare)
        {{ b = local.Inner <s: float = @slope> (a)  spare = Abs(a) }}
        {HEADER} Inner <s> (a) => (b) {{ t = Neg(a)  b = LeakyRelu <alpha: float = @s> (t) }}"""
    model = parse(IO + '{ t, "" = local.Outer <slope = 0.5> (x)  y = local.Outer <slope = 0.25> (t) }' + functions)
    kernels = {"LeakyRelu": lambda x, alpha: x.where(x > 0, x * 0.5)}
    found = onnxval.compare(model, "cpu,triton", {"x": normal(2, 64)}, kernels=kernels).comparisons[0]
    assert found.faults == ["Outer_1/Inner_0/LeakyRelu_1"]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "is empty"),
        (LFS, "git lfs pull"),
        (b"<html>404</html>", "not an ONNX model"),
        (parse(IO + "{ [n] a = Exp(x)  [n] y = Neg(a) }"), "duplicate node names"),
        (parse(IO + "{ y = Exp(q) }"), "nothing produces the tensor 'q'"),
        (parse(IO + "{ a = Exp(y)  y = Exp(a) }"), "cycle"),
        (parse(IO + "{ y = other.Exp(x) }"), "no opset for the domain 'other'"),
        (parse(IO + "{ y = local.F(x) }" + HEADER + "F (a) => (b) { t = local.F(a) b = local.F(t) }"), "calls itself"),
        (nested(MAX_NESTING + 1), "nests subgraphs"),
        (nested(200), "nests subgraphs"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_refusals(tmp_path, content, cause):
    (tmp_path / "m.onnx").write_bytes(content if isinstance(content, bytes) else content.SerializeToString())
    with pytest.raises(InputError, match=cause):
        load_model(tmp_path / "m.onnx")


def test_functions_that_multiply_without_bound_are_refused_before_inlining():
    doubling = "".join(f"{HEADER} F{n} (a) => (b) {{ t = local.F{n + 1}(a) b = local.F{n + 1}(t) }}" for n in range(22))
    with pytest.raises(InputError, match="once its functions are inlined"):
        load_model(parse(IO + "{ y = local.F0(x) }" + doubling))


def test_a_file_over_two_gigabytes_is_refused_unread(tmp_path):
    with open(tmp_path / "m.onnx", "wb") as file:
        file.truncate(2**31 + 1)
    with pytest.raises(InputError, match="external data"):
        load_model(tmp_path / "m.onnx")


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (os.remove, "is missing"),
        (lambda file: os.truncate(file, 100), "is truncated"),
        (lambda file: file.write_bytes(LFS), "git lfs pull"),
        (lambda file: os.link(file, file.with_name("second")), "hard link"),
    ],
)
def test_unusable_external_data(tmp_path, damage, cause):
    path = save_with_data(tmp_path)
    damage(tmp_path / "weights")
    with pytest.raises(InputError, match=cause):
        load_model(path)


@pytest.mark.parametrize("location", ["../beside", "link", "{folder}/beside"])
def test_external_data_may_not_lie_outside_the_folder(tmp_path, location):
    path = save_with_data(tmp_path / "model", location.format(folder=tmp_path))
    path.with_name("weights").rename(tmp_path / "beside")
    path.with_name("link").symlink_to(tmp_path / "beside")
    with pytest.raises(InputError, match="outside the model's folder"):
        load_model(path)


def test_external_data_of_a_constant_in_a_function_is_checked_too(tmp_path):
    model = parse(IO + "{ y = local.F(x) }" + HEADER + "F (a) => (b) { b = Add(a, c) }")
    model.functions[0].node.insert(
        0, helper.make_node("Constant", [], ["c"], value=onnx.numpy_helper.from_array(normal(64)))
    )
    onnx.save(
        model, tmp_path / "m.onnx", save_as_external_data=True, location="c", size_threshold=0, convert_attribute=True
    )
    constant = next(iter(load_model(tmp_path / "m.onnx").graph))
    np.testing.assert_array_equal(constant.attributes["value"].as_tensor().numpy(), normal(64))
    os.remove(tmp_path / "c")
    with pytest.raises(InputError, match="is missing"):
        load_model(tmp_path / "m.onnx")


def test_a_proto_whose_external_data_was_not_loaded_is_refused(tmp_path):
    with pytest.raises(InputError, match="not loaded"):
        load_model(onnx.load(save_with_data(tmp_path), load_external_data=False))


def test_a_hub_cache_of_links_to_blobs_runs(tmp_path):
    blobs, snapshot = save_with_data(tmp_path / "blobs").parent, tmp_path / "snapshot"
    snapshot.mkdir()
    for name, blob in (("m.onnx", "1a"), ("weights", "2b")):
        (snapshot / name).symlink_to((blobs / name).rename(blobs / blob))
    assert onnxval.compare(snapshot / "m.onnx", "cpu,triton,reference").exit_code == 0
