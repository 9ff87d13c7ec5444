import numpy as np
import onnx
import pytest

from onnxval import ops
from onnxval_models.operators import OPERATORS, find_cases
from onnxval_models.registry import build_example, model_names


@pytest.mark.parametrize("operator", OPERATORS)
def test_every_case_is_a_valid_model_with_its_inputs(operator):
    for case in find_cases(operator, random=3):
        onnx.checker.check_model(case.model)
        assert [value.name for value in case.model.graph.input] == list(case.inputs), case
        assert case.operator.op_type in [node.op_type for node in case.model.graph.node], case


@pytest.mark.parametrize("operator", OPERATORS)
def test_a_generated_case_is_replayed_by_its_name(operator):
    *_, other, case = find_cases(operator, random=2, seed=40)
    (replayed,) = find_cases(case.id)
    assert replayed.model == case.model != other.model
    assert all(np.array_equal(replayed.inputs[name], array) for name, array in case.inputs.items())


def test_every_operator_with_a_triton_kernel_has_cases():
    with_cases = {(operator.domain, operator.op_type) for operator in OPERATORS.values()}
    assert {(op.domain, op.op_type) for op in ops.OPERATORS if op.triton} <= with_cases


def test_names_are_unique_and_need_no_quoting():
    names = model_names()
    assert len(set(names)) == len(names)
    assert all(name.replace("/", "").replace("-", "").isalnum() for name in names)


def test_warp_cases_cover_every_border_interpolation_channel_count_and_shape():
    assert len(find_cases("WarpPerspective/*ch-*")) == 5 * 4 * 3 * 3


def test_an_unknown_name_gets_the_choices_or_the_nearest():
    with pytest.raises(ValueError, match="choose from RoiAlign"):
        find_cases("Gather")
    with pytest.raises(ValueError, match="the nearest is second-image"):
        find_cases("RoiAlign/second-img")
    with pytest.raises(ValueError, match="choose from detector"):
        build_example("yolo")
