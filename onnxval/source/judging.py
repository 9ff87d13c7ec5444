"""The audit of an export on one sample: each node is Right if it does its part of what the module does."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Sequence

import onnx_ir as ir
import torch

from onnxval.audit.findings import Finding, Region, Right, Unknown, Wrong
from onnxval.audit.own_error import region_of
from onnxval.comparison.wording import count, of_module
from onnxval.interpreter.run import FALLBACK, Interpreter
from onnxval.load.lineage import upstream
from onnxval.load.model import subgraphs
from onnxval.numerics.difference import heat_map
from onnxval.ops import Trait, is_random, op_of
from onnxval.report import Difference, OwnError, WrongModule
from onnxval.runtimes import Arrays
from onnxval.source.alignment import Alignment
from onnxval.source.binding import exchanged_inputs
from onnxval.source.blame import Blame
from onnxval.source.breaks import Break, BreakSearch
from onnxval.source.exported import Export
from onnxval.source.lookup import difference, is_comparable
from onnxval.source.rounding import ROUNDING_RANGE, tolerance_for
from onnxval.source.scopes import Scopes

_MOST_WRONG_MODULES = 10
_MOST_BREAKS = 60
QUANTIZED = "the file is quantized, so only its results are compared: give the float file, and this one to --against"


class Judgement:
    """`findings` has the regions that are not Right. `tf32` says that the module is using it."""

    def __init__(self, export: Export, inputs: Arrays, tf32: bool = False, in_eval_mode: bool = False):
        self._export, self._graph = export, export.model.graph
        captured = export.capture(inputs, in_eval_mode)
        # TF32 has the precision of float16.
        self.alignment = Alignment(export.interpreter, captured, inputs, tolerance_for([torch.float16] * tf32))
        scopes = Scopes(self._graph, export.module.modules)
        self._blame = Blame(export.module, self.alignment, scopes)
        self.findings: list[Wrong | Unknown] = []
        self._check_input_names(exchanged_inputs(export.module.root, export.binding(inputs).convention))
        self._search(BreakSearch(self.alignment, scopes))

    @property
    def wrong(self) -> list[Wrong]:
        return [each for each in self.findings if isinstance(each, Wrong)]

    def _check_input_names(self, exchanged: dict[str, str]) -> None:
        """Whoever feeds such a file by its names gets other results than from the module."""
        readers = [node for value in self._graph.inputs if value.name in exchanged for node in value.consumers()]
        if readers := [node for node in self._graph if node in readers]:
            module = self._blame.of_input_names(exchanged, readers)
            self.findings.append(Wrong(region_of(readers), module.description, None, "export", True, module=module))

    def _search(self, search: BreakSearch) -> None:
        if any(op_of(node).has(Trait.QUANTIZED) for node in self._graph.all_nodes()):
            self._leave(self._graph if search.open_outputs() else (), QUANTIZED)
            return
        for done, found in enumerate(search):
            if len(self.wrong) == _MOST_WRONG_MODULES or done == _MOST_BREAKS:
                rest = (node for node in self._graph if self.alignment.anchors.keys().isdisjoint(node.outputs))
                reason = f"the search stopped after {count(done, 'difference')} from the module"
                self._leave([*found.nodes, *rest], reason, failed=not self.wrong)
                return
            self._judge(found)

    def _judge(self, found: Break) -> None:
        alignment, value = self.alignment, found.site.value
        whose = of_module(self._blame.call_of(found).name)
        inner = [each for node in found.nodes for each in (node, *_inner_nodes(node))]
        if alignment.captured.is_random and any(map(is_random, inner)):
            self._leave(found.nodes, f"{whose} is random")
        elif found.nodes and value in alignment.values and self._may_be_rounding(found, inner):
            if difference(found.point.value, found.actual).size > ROUNDING_RANGE * self._tolerance(found):
                self._leave(found.nodes, f"{whose} gives another result, but a tie or a close call in it may do that")
        elif stand_ins := self._without_definition(found.nodes):
            reason = f"{whose} gives another result, which may be the export's fault or that of ORT's {stand_ins[0]}"
            self._leave(found.nodes, reason, failed=True)
        elif found.nodes and self._agrees_on_ort(found):
            self._leave(found.nodes, f"{whose} agrees with ONNX Runtime's CPU kernels, but not with onnxval's own")
        else:
            self._add(self._blame.of(found), found)

    def _tolerance(self, found: Break) -> float:
        return self.alignment.tolerance_at(found.site.value, found.point)

    def _may_be_rounding(self, found: Break, nodes: list[ir.Node]) -> bool:
        return not any(map(is_random, nodes)) and self.alignment.may_be_rounding(found.site.value, found.point)

    def _without_definition(self, nodes: list[ir.Node]) -> list[str]:
        """The operators for which a runtime had to stand in, and which so cannot witness against the export."""
        names = {node.name: node for node in nodes if not is_random(node)}
        replayed = (name for name, place in self._export.interpreter.ran_on.items() if place == FALLBACK)
        return [node.op_type for name in replayed for top, node in names.items() if f"{name}/".startswith(f"{top}/")]

    def _agrees_on_ort(self, found: Break) -> bool:
        """A second witness, for where ONNX permits several results. If ORT is wrong, its own audit says so."""
        witness = Interpreter(self._export.model, self._export.interpreter.device, layers=())
        value = self.alignment.recompute(found.nodes, interpreter=witness).get(found.site.value)
        return is_comparable(value) and difference(found.point.value, value).size <= self._tolerance(found)  # type: ignore[arg-type]

    def _leave(self, nodes: Iterable[ir.Node], reason: str, failed: bool = False) -> None:
        self.findings += [Unknown(region_of([node]), reason, failed) for node in nodes]

    def _add(self, module: WrongModule, found: Break) -> None:
        """A module that is called twice, or has two outputs, is still one finding."""
        for at, known in enumerate(self.findings):
            if isinstance(known, Wrong) and known.module and known.module.name == module.name:
                nodes = list(dict.fromkeys([*known.module.nodes, *module.nodes]))
                region = dataclasses.replace(known.region, nodes=tuple(dict.fromkeys([*known.region.nodes, *nodes])))
                merged = dataclasses.replace(known.module, nodes=nodes)
                self.findings[at] = dataclasses.replace(known, region=region, module=merged)
                return
        has_map = is_comparable(found.actual) and found.actual.shape == found.point.value.shape
        drawn = heat_map(found.site.value.name or "", found.point.value, found.actual) if has_map else None
        region = region_of(found.nodes) if found.nodes else self._neighbour(found)
        self.findings.append(Wrong(region, module.description, None, "export", True, heat_map=drawn, module=module))

    def _neighbour(self, found: Break) -> Region:
        """For a module that left no node, the one that should have read its output."""
        value = found.site.value
        readers = found.site.readers or [] if found.output or found.site.readers else value.consumers()
        nodes = [node for node in (*readers, value.producer(), *self._graph) if node in self.alignment.reads]
        return region_of(nodes[:1]) if nodes else Region((value.name or "",), value.name or "", "")  # type: ignore[arg-type]

    def cleared(self, label: str, tf32: Sequence[ir.Node] = ()) -> list[Finding]:
        """The other nodes that feed the outputs. Those in `tf32` were judged without it."""
        taken = {name for finding in self.findings for name in finding.region.nodes}
        used = upstream(value.producer() for value in self._graph.outputs)
        return [
            Right(region_of([node]), self._own_error(node, label, "tf32" if node in tf32 else None))
            for node in self._graph
            if node in used and node.name not in taken
        ]

    def _own_error(self, node: ir.Node, label: str, precision: str | None) -> OwnError | None:
        value, alignment = node.outputs[0], self.alignment
        if value not in alignment.gaps and precision is None:
            return None
        gap = dataclasses.replace(alignment.gaps.get(value) or Difference(""), tensor=value.name or "")
        return OwnError(
            label,
            gap,
            alignment.tolerance,
            min(gap.size / alignment.tolerance, 1),
            precision=precision,
            format=precision,
        )


def _inner_nodes(node: ir.Node) -> list[ir.Node]:
    return [each for body in subgraphs(node) for each in body.all_nodes()]
