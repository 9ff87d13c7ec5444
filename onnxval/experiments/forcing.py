"""Making the candidate take the reference's decisions, which realigns its rows and shows which decision mattered."""

from __future__ import annotations

import weakref
from collections.abc import Collection, Mapping, Sequence

import numpy as np
import onnx_ir as ir

from onnxval.audit.graph_index import index_of
from onnxval.comparison.gate import Changes
from onnxval.errors import ProviderError
from onnxval.experiments.trial import Trial
from onnxval.load.model import Model, Value, load_model
from onnxval.ops import Trait, flips, op_of
from onnxval.runtimes import Edit, Run, Side

_WITHOUT_SWITCH = Trait.QUANTIZED | Trait.SAMPLES
# Each forced tensor's name, type and rank, and whether it has a switch.
Signature = frozenset[tuple[str, ir.DataType, int, bool]]
# The same model object lets a provider keep the session for the next sample.
_rewired_models: weakref.WeakKeyDictionary[Model, dict[Signature, Model]] = weakref.WeakKeyDictionary()


class Forcing:
    """`decided` has the tensors to force at each node. The methods raise ProviderError if the runtime refuses that.

    A search forces more or fewer of the nodes `searched`, from the first on. The others get a switch, so that one
    session serves the whole search. Quantizers and samplers get none: even when off, it would prevent their fusions.
    """

    def __init__(self, trial: Trial, decided: Mapping[str, Mapping[str, Value]], searched: Sequence[str]):
        self._trial, self._decided, nodes = trial, decided, index_of(trial.candidate.model).nodes
        self._switched = [name for name in searched[1:] if not op_of(nodes[name].node).has(_WITHOUT_SWITCH)]
        self._has_run = False
        self._results: dict[frozenset[str], Changes] = {}
        self._own: dict[frozenset[str], Mapping[str, Value]] = {}

    def run(self, nodes: Collection[str], instead: Mapping[str, Value] | None = None) -> Run:
        """Each of these nodes still runs, so its own choice can be seen; its consumers read the reference's.

        `instead` gives other values for some of their tensors.
        """
        try:
            run = self._run(nodes, instead or {})
        except ProviderError:
            if self._has_run or not self._switched:
                raise
            # A switch hides its tensor's shape, which some runtimes need to know.
            self._switched = []
            run = self._run(nodes, instead or {})
        self._has_run = True
        return run

    def _run(self, nodes: Collection[str], instead: Mapping[str, Value]) -> Run:
        values = {name: value for node in (*nodes, *self._switched) for name, value in self._decided[node].items()}
        values |= instead
        switches = {name: np.array(node in nodes) for node in self._switched for name in self._decided[node]}
        inputs = {_input_name(name): value for name, value in values.items()}
        inputs |= {_switch_name(name): is_on for name, is_on in switches.items()}
        return self._trial.candidate.edited(_force(values, switches), inputs)

    def results(self, nodes: Collection[str]) -> Changes:
        if (key := frozenset(nodes)) not in self._results:
            run, tensors = self.run(nodes), {name for node in nodes for name in self._decided[node]}
            self._own[key] = {name: value for name, value in (run.outputs or {}).items() if name in tensors}
            self._results[key] = self.results_of(run)
        return self._results[key]

    def own(self, nodes: Collection[str]) -> Mapping[str, Value]:
        """What these nodes decide themselves, by tensor, when all of them are forced."""
        self.results(nodes)
        return self._own[frozenset(nodes)]

    def results_of(self, run: Run) -> Changes:
        names = zip(self._trial.candidate.model.outputs, run.model.outputs, strict=False)
        return self._trial.changes({own.name: (run.outputs or {})[forced.name] for own, forced in names})


def _force(values: Mapping[str, Value], switched: Collection[str]) -> Edit:
    signature = frozenset(
        (name, ir.DataType.from_numpy(value.dtype), value.ndim, name in switched) for name, value in values.items()
    )

    def edit(side: Side) -> Side:
        known = _rewired_models.setdefault(side.model, {})
        if signature not in known:
            known[signature] = _rewired(side.model, signature)
        return Side(known[signature], side.runtime.for_part())

    return edit


def _input_name(tensor: str) -> str:
    return f"{tensor}/forced"


def _switch_name(tensor: str) -> str:
    return f"{tensor}/is_forced"


def _rewired(model: Model, signature: Signature) -> Model:
    copy, kinds = model.onnx.clone(), {each[0]: each[1:] for each in signature}
    graph = copy.graph
    for node in list(graph):
        for position, value in enumerate(node.outputs):
            if value.name in kinds:
                dtype, rank, has_switch = kinds[value.name or ""]
                given = ir.val(_input_name(value.name or ""), dtype, ir.Shape([None] * rank))
                graph.inputs.append(given)
                replacements = {position: ir.node("Identity", [given])} | flips.derived_outputs(node, position, given)
                for index, replacement in replacements.items():
                    _redirect(graph, node, node.outputs[index], replacement)
                if has_switch:
                    _add_switch(graph, node, value, given)
    return load_model(copy)


def _add_switch(graph: ir.Graph, node: ir.Node, own: ir.Value, given: ir.Value) -> None:
    """The readers of `given` get the node's `own` output instead, while a further input is false."""
    is_on = ir.val(_switch_name(own.name or ""), ir.DataType.BOOL, ir.Shape([]))
    graph.inputs.append(is_on)

    def like_given(suffix: str) -> ir.Value:
        return ir.Value(name=f"{own.name}/{suffix}", type=given.type, shape=given.shape)

    def branch(name: str, source: ir.Value) -> ir.Graph:
        result = like_given(name)
        return ir.Graph([], [result], nodes=[ir.node("Identity", [source], outputs=[result], name=name)], name=name)

    chosen = like_given("switched")
    given.replace_all_uses_with(chosen)
    branches = {name: branch(name, source) for name, source in (("then_branch", given), ("else_branch", own))}
    graph.insert_after(node, ir.node("If", [is_on], branches, outputs=[chosen], name=chosen.name))


def _redirect(graph: ir.Graph, node: ir.Node, value: ir.Value, replacement: ir.Node) -> None:
    result = replacement.outputs[0]
    replacement.name = result.name = f"{value.name}/followed"
    result.type, result.shape = value.type, value.shape
    helpers = [maker for each in replacement.inputs if each and (maker := each.producer()) and maker.graph is None]
    graph.insert_after(node, [*helpers, replacement])
    ir.convenience.replace_all_uses_with(value, result, replace_graph_outputs=True)
    # As an output, the node's own choice is not optimized away.
    graph.outputs.append(value)
