"""ONNX's conformance cases with every Triton kernel laid over the table."""

import pytest
from conformance.exceptions import IN_ANY_TYPE
from conformance.harness import load_cases, run_case

from on_ort import assert_same_bits, on_ort
from onnxval.interpreter.run import Interpreter
from onnxval.load.model import CUSTOM_DOMAIN, input_names, load_model
from onnxval.ops import OPERATORS, attributes, triton_operators

LAYERS = [("triton", triton_operators(all_kernels=True)), ("torch", OPERATORS)]
OP_TYPES = sorted({entry.op_type for entry in LAYERS[0][1] if entry.domain != CUSTOM_DOMAIN})
ALIGNED_CORNERS = [f"test_resize_downsample_scales_{mode}_align_corners" for mode in ("linear", "cubic")]
ONLY_ON_INTEGERS_AND_STRINGS = {"Equal"}
SHARDS = 4


def assert_only_exceptions_fail(cases, device):
    """Returns whether any case ran in Triton."""
    outcomes = {case.name: run_case(case, LAYERS, device) for case in cases}
    failed = {name: outcome.detail for name, outcome in outcomes.items() if outcome.status == "failed"}
    assert failed.keys() == IN_ANY_TYPE.keys() & outcomes.keys(), failed
    return any("triton" in outcome.labels for outcome in outcomes.values())


@pytest.mark.parametrize("op_type", OP_TYPES)
def test_single_nodes(request, device, op_type):
    cases = [case for case in load_cases(request.config).values() if case.op_types == [op_type]]
    assert assert_only_exceptions_fail(cases, device) or op_type in ONLY_ON_INTEGERS_AND_STRINGS


@pytest.mark.parametrize("shard", range(SHARDS))
def test_expanded_functions(request, device, shard):
    """All of them on a GPU; one in ten in Triton's interpreter, where they are slow."""
    cases = load_cases(request.config).values()
    graphs = [case for case in cases if len(case.op_types) > 1 and set(case.op_types) & set(OP_TYPES)]
    assert assert_only_exceptions_fail(graphs[shard :: SHARDS if device == "cuda" else 10 * SHARDS], device)


@pytest.mark.parametrize("name", ALIGNED_CORNERS)
def test_aligned_corners_have_orts_bits(request, device, name):
    case = load_cases(request.config)[name]
    model = load_model(case.model())
    (node,), ((inputs, _),) = model.graph, case.data_sets()
    feeds = {spec.name: value for spec, value in zip(model.inputs, inputs, strict=True)}
    (actual,) = Interpreter(model, device, LAYERS).run(feeds).values()
    assert_same_bits(actual, on_ort(node.op_type, [feeds.get(name) for name in input_names(node)], **attributes(node)))
