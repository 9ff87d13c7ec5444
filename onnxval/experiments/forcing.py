"""Making the candidate take the reference's decisions, which realigns its rows and shows which decision mattered."""

from __future__ import annotations

import weakref
from collections.abc import Collection, Mapping

import onnx_ir as ir

from onnxval.comparison.gate import Results
from onnxval.experiments.trial import Trial
from onnxval.load.model import Model, Value, load_model
from onnxval.ops import flips
from onnxval.pairing.trace import CANDIDATE
from onnxval.runtimes import Edit, Run, Side

# Each forced tensor's name, type and rank.
Signature = frozenset[tuple[str, ir.DataType, int]]
# The same model object lets a provider keep the session for the next sample.
_rewired_models: weakref.WeakKeyDictionary[Model, dict[Signature, Model]] = weakref.WeakKeyDictionary()


class Forcing:
    """`decided` has the tensors to force at each node. The methods raise ProviderError if the runtime refuses that."""

    def __init__(self, trial: Trial, decided: Mapping[str, Mapping[str, Value]]):
        self._trial, self._decided = trial, decided
        self._results: dict[frozenset[str], Results] = {}
        self._own: dict[frozenset[str], Mapping[str, Value]] = {}

    def run(self, nodes: Collection[str], instead: Mapping[str, Value] | None = None) -> Run:
        """Each of these nodes still runs, so its own choice can be seen; its consumers read the reference's.

        `instead` gives other values for some of their tensors.
        """
        values = {name: value for node in nodes for name, value in self._decided[node].items()} | dict(instead or {})
        return self._trial.candidate.edited(force(values), {_input_name(name): value for name, value in values.items()})

    def results(self, nodes: Collection[str]) -> Results:
        if (key := frozenset(nodes)) not in self._results:
            self._results[key] = self.results_of(self.run(nodes))
        return self._results[key]

    def own(self, nodes: Collection[str]) -> Mapping[str, Value]:
        """What these nodes decide themselves, by tensor, when all of them are forced."""
        if (key := frozenset(nodes)) not in self._own:
            self._own[key] = self.run(nodes).outputs or {}
        return self._own[key]

    def results_of(self, run: Run) -> Results:
        names = zip(self._trial.candidate.model.outputs, run.model.outputs, strict=False)
        return self._trial.results({CANDIDATE: {own.name: (run.outputs or {})[forced.name] for own, forced in names}})


def force(values: Mapping[str, Value]) -> Edit:
    signature = frozenset((name, ir.DataType.from_numpy(value.dtype), value.ndim) for name, value in values.items())

    def edit(side: Side) -> Side:
        known = _rewired_models.setdefault(side.model, {})
        if signature not in known:
            known[signature] = _rewired(side.model, signature)
        return Side(known[signature], side.runtime.for_part())

    return edit


def _input_name(tensor: str) -> str:
    return f"{tensor}/forced"


def _rewired(model: Model, signature: Signature) -> Model:
    copy, kinds = model.onnx.clone(), {name: (dtype, rank) for name, dtype, rank in signature}
    graph = copy.graph
    for node in list(graph):
        for position, value in enumerate(node.outputs):
            if value.name in kinds:
                dtype, rank = kinds[value.name or ""]
                given = ir.val(_input_name(value.name or ""), dtype, ir.Shape([None] * rank))
                graph.inputs.append(given)
                replacements = {position: ir.node("Identity", [given])} | flips.derived_outputs(node, position, given)
                for index, replacement in replacements.items():
                    _redirect(graph, node, node.outputs[index], replacement)
    return load_model(copy)


def _redirect(graph: ir.Graph, node: ir.Node, value: ir.Value, replacement: ir.Node) -> None:
    result = replacement.outputs[0]
    replacement.name = result.name = f"{value.name}/followed"
    result.type, result.shape = value.type, value.shape
    graph.insert_after(node, replacement)
    ir.convenience.replace_all_uses_with(value, result, replace_graph_outputs=True)
    # As an output, the node's own choice is not optimized away.
    graph.outputs.append(value)
