"""The rule itself, over random graphs with planted faults and planted failures of the oracle, taps and experiments."""

import functools
import os
import random

import pytest
from random_graphs import RandomGraph

import onnxval
from onnxval.comparison.summary import Summary
from onnxval.ops import oracle
from onnxval.pipeline.sampling import Candidate
from scripted import Scripted, gain, one_ulp_up

seeds = pytest.mark.parametrize("seed", range(int(os.environ.get("ONNXVAL_SEEDS", 24))))
PLANTABLE = ("Conv", "MatMul", "Gemm", "Add", "Mul", "Concat", "Transpose", "Resize", "MaxPool", "Relu")
MISHAPS = ("none", "oracle", "tap", "experiment load", "experiment tap", "experiment oracle")


class Scenario:
    """A graph whose runtime fuses some nodes, with one mishap. Each comparison gets a fresh runtime."""

    def __init__(self, seed, monkeypatch):
        self.graph = graph = RandomGraph(seed, decisions=False)
        self.mishap = MISHAPS[seed % len(MISHAPS)]
        sites = [node for node in graph.nodes if node.op_type in PLANTABLE] or graph.nodes[:1]
        self.planted = {graph.pick(*sites).output[0] for _ in range(2)}
        inner = [node.output[0] for node in graph.nodes if node.output[0] not in {*graph.outputs, *self.planted}]
        self.hidden = {name for name in inner if graph.pick(True, False, False, False)}
        self.is_experiment = False
        estimate, unlucky = oracle.estimate, graph.pick(*graph.nodes).op_type

        def failing(node, *arguments):
            in_experiment = self.mishap == "experiment oracle" and self.is_experiment
            if in_experiment or (self.mishap == "oracle" and node.op_type == unlucky):
                raise MemoryError
            return estimate(node, *arguments)

        monkeypatch.setattr(oracle, "estimate", failing)

    def refuses(self, action, runtime, model):
        self.is_experiment = bool(runtime.options)
        return self.mishap == f"{'experiment ' * self.is_experiment}{action}"

    def compare(self, explain=True, **script):
        candidate = Scripted(hides=self.hidden, refuses=self.refuses, **script)
        sides = [Scripted("healthy"), candidate]
        return onnxval.compare(self.graph.model(), sides, self.graph.inputs, detections="none", explain=explain)


@seeds
@pytest.mark.parametrize("kind", ["changes", "fused"])
def test_a_planted_fault_never_passes_and_no_experiment_acquits_it(seed, kind, monkeypatch):
    scenario = Scenario(seed, monkeypatch)
    script = {kind: dict.fromkeys(scenario.planted, gain(1.05))}
    plain, explained = (scenario.compare(explain, **script) for explain in (False, True))
    assert plain.exit_code != 0 and explained.exit_code != 0
    assert explained.verdict == "fault" or plain.verdict != "fault"
    assert set(explained.comparisons[0].faults) <= set(plain.comparisons[0].faults)


@seeds
def test_a_healthy_graph_is_never_blamed(seed, monkeypatch):
    scenario = Scenario(seed, monkeypatch)
    rounded = [node.output[0] for node in scenario.graph.nodes if node.op_type in ("Conv", "MatMul", "Gemm")]
    report = scenario.compare(changes=dict.fromkeys(rounded, one_ulp_up))
    assert report.exit_code == {"oracle": 3, "tap": 2}.get(scenario.mishap, 0)


@pytest.mark.parametrize("seed", range(3))
def test_summaries_merge_in_any_order(seed, monkeypatch):
    parts, add = [], Candidate.add
    monkeypatch.setattr(Candidate, "add", lambda self, case, most: (parts.append(case.summary), add(self, case, most)))
    graph = RandomGraph(seed, decisions=False)
    candidate = Scripted(changes={graph.nodes[0].output[0]: gain(1.05, lambda call: call > 5)})
    onnxval.compare(graph.model(), [Scripted("healthy"), candidate], iterations=6, inspect="all", explain=False)
    shuffled = random.Random(seed).sample(parts * 2, 2 * len(parts))
    whole = functools.reduce(Summary.__add__, parts)
    assert whole.faults and functools.reduce(Summary.__add__, shuffled) == whole
