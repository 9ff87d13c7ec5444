"""What must hold of any model. Set ONNXVAL_SEEDS to try more of them."""

import os

import numpy as np
import pytest
from random_graphs import RandomGraph

import onnxval
from onnxval.load.model import load_model
from onnxval.ops import Unsupported, evaluate

seeds = pytest.mark.parametrize("seed", range(int(os.environ.get("ONNXVAL_SEEDS", 12))))
# After these, a gain of 1.001 is far outside the allowance whatever the data.
PLANTABLE = ("Conv", "MatMul", "Gemm", "Add", "Mul", "Concat", "Transpose", "Resize", "MaxPool", "Relu")


def with_gain(model, names):
    nodes = {node.name: node for node in load_model(model).graph}

    def kernel(*inputs, node_name, **attributes):
        if node_name not in names:
            raise Unsupported(node_name)
        return evaluate(nodes[node_name], inputs)[0] * 1.001

    return {nodes[name].op_type: kernel for name in names}


def compare(graph, providers, **options):
    return onnxval.compare(graph.model(), providers, graph.inputs, detections="none", **options)


@seeds
def test_a_provider_against_itself_is_identical(seed):
    graph = RandomGraph(seed)
    provider = graph.pick("cpu", "cpu:opt=none", "triton")
    assert compare(graph, [provider, provider]).verdict == "identical"


@seeds
def test_a_healthy_pair_gives_no_fault(seed):
    report = compare(RandomGraph(seed), ["cpu:opt=none", "cpu", "triton"])
    assert [(found.faults, found.failure) for found in report.comparisons] == [([], None)] * 2


@pytest.mark.cuda
@seeds
def test_a_healthy_gpu_gives_no_fault(seed):
    report = compare(RandomGraph(seed), ["cpu", "cuda", "cuda:tf32=off"])
    assert [(found.faults, found.failure) for found in report.comparisons] == [([], None)] * 2


@seeds
def test_planted_faults_are_found_at_their_nodes(seed):
    graph = RandomGraph(seed)
    sites = [node.name for node in graph.nodes if node.op_type in PLANTABLE] or [graph.nodes[0].name]
    planted = {graph.pick(*sites), graph.pick(*sites)}
    found = compare(graph, ["cpu", "triton"], kernels=with_gain(graph.model(), planted), explain=False).comparisons[0]
    assert (set(found.faults), found.first_divergent.provider) == (planted, "triton")


@seeds
def test_a_changed_weight_is_found_at_its_node(seed):
    graph = next(graph for step in range(10) if (graph := RandomGraph(seed + 1000 * step, decisions=False)).weights)
    name = graph.pick(*graph.weights)
    weight = graph.constants[name]
    twin = graph.model(**{name: weight + np.float32(0.1) * graph.rng.standard_normal(weight.shape, np.float32)})
    found = compare(graph, ["cpu"], against=twin).comparisons[0]
    # A bias before a Softmax or a normalisation may have no effect.
    harmless = all(output.relative_l2 < 1e-5 for output in found.outputs)
    assert found.faults == [graph.weights[name]] or (harmless and not found.faults)


@seeds
def test_the_memory_budget_does_not_change_the_report(seed):
    graph = RandomGraph(seed)
    small, large = (compare(graph, ["cpu:opt=none", "cpu", "triton"], memory=size) for size in (1, "1GB"))
    assert small.to_dict() == large.to_dict()
