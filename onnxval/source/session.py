"""A module as a session of the file that was exported from it."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import onnx_ir as ir

from onnxval.audit.findings import Audit, Scope, Unknown, Wrong
from onnxval.audit.side import NOT_REPRODUCED
from onnxval.interpreter.run import Interpreter
from onnxval.load.model import Model, Value
from onnxval.numerics.convert import to_numpy, to_torch
from onnxval.ops import Trait, op_of
from onnxval.runtimes import Arrays, Session, Tap
from onnxval.source.exported import Export, describe_shapes, takes_several_sizes
from onnxval.source.judging import Judgement
from onnxval.source.lookup import difference
from onnxval.source.rounding import ROUNDING_RANGE
from onnxval.source.user_module import CONVOLUTIONS, PRODUCTS
from onnxval.workers.auditing import SelfAuditing

_TF32 = "PyTorch used TF32 here, so the export was judged on a second run without it"
_ONE_SIZE = "the file takes several sizes, but all samples had one: a shape frozen by tracing shows only on another"


class ModuleSession(SelfAuditing):
    """Its taps give the module's own tensors where the graph has them, and the graph's way from one to the next."""

    def __init__(self, export: Export, label: str, tf32: bool):
        self._export, self._label, self._tf32 = export, label, tf32
        # The tensors of the latest sample, which is traced right after its audit.
        self._latest: tuple[Arrays, Mapping[str, Any]] | None = None

    def run(self, inputs: Arrays) -> dict[str, Value]:
        with self._export.module.without_tf32(not self._tf32):
            return self._export.run(inputs)

    def tap(self, inputs: Arrays, budget: int) -> Tap:
        return self.tap_on("cpu", inputs, budget)

    def tap_on(self, device: str, inputs: Arrays, budget: int) -> Tap:
        if self._latest is None or self._latest[0] is not inputs:
            self._latest = None
            with self._export.module.without_tf32(not self._tf32):
                self._latest = inputs, Judgement(self._export, inputs, self._tf32).alignment.exposed()
        return _tap_of(self._export.model, self._latest[1])

    def audit(self, inputs: Arrays, outputs: Arrays | None, scope: Scope) -> Audit:
        export, self._latest = self._export, None
        ran_on = {node.name or "": "pytorch" for node in export.model.graph}
        if outputs is None:
            return Audit(ran_on, unreached="the module failed")
        switches = export.module.tf32_switches() if self._tf32 else []
        with export.module.without_tf32():
            exact = export.run(inputs) if switches else outputs
            judgement = Judgement(export, inputs)
            findings = [self._with_mistake(each, judgement, inputs) for each in self._explained(judgement, inputs)]
        has_tf32 = any(difference(to_torch(exact[name]), to_torch(outputs[name])).differing for name in outputs)
        cleared = judgement.cleared(self._label, _products(export.model, switches) if has_tf32 else ())
        if not (is_reproduced := _reproduces(judgement, exact)):
            cleared = [Unknown(each.region, NOT_REPRODUCED, failed=True) for each in cleared]
        self._latest = None if switches else (inputs, judgement.alignment.exposed())
        notes = (*[_TF32] * has_tf32, *self._notes(judgement, inputs))
        notes += (_describe_pairs(judgement),) if is_reproduced and not judgement.findings else ()
        return Audit(ran_on, notes=notes).with_findings([*findings, *cleared])

    def _explained(self, judgement: Judgement, inputs: Arrays) -> list[Wrong | Unknown]:
        """Training mode is named for the modules that are right in eval mode."""
        if not (judgement.wrong and self._export.module.in_training):
            return judgement.findings
        again = Judgement(self._export, inputs, in_eval_mode=True)
        stay = {name for each in again.findings for name in each.region.nodes}
        advice = "the module is in training mode; after .eval() it matches the file (checked)"
        return [
            _mistaken(each, "training", advice)
            if isinstance(each, Wrong) and stay.isdisjoint(each.region.nodes)
            else each
            for each in judgement.findings
        ]

    def _with_mistake(self, found: Wrong | Unknown, judgement: Judgement, inputs: Arrays) -> Wrong | Unknown:
        """What holds at one size and not at another was frozen by tracing."""
        if isinstance(found, Unknown) or found.module is None or found.module.mistake not in (None, "frozen"):
            return found
        export, here = self._export, describe_shapes(inputs)
        others = [(size, each) for size, each in export.sizes.items() if size != here]
        right = next(
            (size for size, each in others if export.agrees_on(each, 10 * judgement.alignment.tolerance)), None
        )
        if right is None:
            return found
        text = f"a shape or a branch was frozen by tracing: the file matches the module for {right}, but not for {here}"
        return _mistaken(found, "frozen", text)

    def _notes(self, judgement: Judgement, inputs: Arrays) -> list[str]:
        export = self._export
        notes = list(export.binding(inputs).notes)
        if export.module.in_training and not any(each.module for each in judgement.wrong):
            notes.append("the module is in training mode: call .eval() on it, and before exporting it too")
        notes += [_ONE_SIZE] * (takes_several_sizes(export.model) and len(export.sizes) == 1 and not judgement.wrong)
        return notes

    def close(self) -> None:
        self._latest = None


class SubgraphSession(Session):
    """The body of an If or Loop has no module of its own, so it is run as ONNX defines it."""

    def __init__(self, model: Model, libraries: Sequence[str]):
        self._interpreter = Interpreter(model)
        self._interpreter.libraries = libraries

    def run(self, inputs: Arrays) -> dict[str, Value]:
        return self._interpreter.run(inputs)

    def tap(self, inputs: Arrays, budget: int) -> Tap:
        steps = self._interpreter.steps(inputs)
        tensors = {
            value.name or "": each for node, made in steps for value, each in zip(node.outputs, made, strict=True)
        }
        return _tap_of(self._interpreter.model, tensors)


def _tap_of(model: Model, tensors: Mapping[str, Any]) -> Tap:
    names = [value.name for node in model.graph for value in node.outputs if value.name and value.name in tensors]
    return Tap(frozenset(names), ((name, to_numpy(tensors[name])) for name in names))


def _describe_pairs(judgement: Judgement) -> str:
    calls = [call for call in judgement.alignment.captured.calls if call.results]
    paired = sum(not judgement.alignment.paired.isdisjoint(call.results) for call in calls)
    rest = "; the others were judged by what follows from them" * (paired < len(calls))
    return f"the export is right: {paired:,} of {len(calls):,} module calls gave a tensor that the file has{rest}"


def _mistaken(found: Wrong, mistake: str, advice: str) -> Wrong:
    assert found.module is not None
    return dataclasses.replace(found, module=dataclasses.replace(found.module, mistake=mistake, advice=advice))


def _reproduces(judgement: Judgement, outputs: Arrays) -> bool:
    """Hooks keep PyTorch from some of its fused kernels, so the bits need not be the same."""
    alignment = judgement.alignment
    gaps = (
        difference(to_torch(outputs[name]), point.value.cpu()) for name, point in alignment.captured.outputs.items()
    )
    return all(gap.size <= ROUNDING_RANGE * alignment.tolerance for gap in gaps)


def _products(model: Model, switches: Sequence[str]) -> list[ir.Node]:
    """The nodes whose counterparts these switches give TF32. A convolution is the product with a stored kernel."""

    def switch_of(node: ir.Node) -> str:
        kernel = node.inputs[1] if len(node.inputs) > 1 else None
        return CONVOLUTIONS if kernel and kernel.is_initializer() and len(kernel.shape or ()) > 2 else PRODUCTS

    return [node for node in model.graph if op_of(node).has(Trait.PRODUCT) and switch_of(node) in switches]
