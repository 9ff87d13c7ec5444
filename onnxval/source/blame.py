"""Whose fault a break is, and which of the usual mistakes it looks like."""

from __future__ import annotations

import inspect
from collections.abc import Iterable
from pathlib import Path

import onnx_ir as ir
from torch import nn
from torch.nn.modules.dropout import _DropoutNd

from onnxval.load.lineage import upstream
from onnxval.ops import is_random, op_of
from onnxval.report import WrongModule
from onnxval.source.alignment import Alignment
from onnxval.source.breaks import Break
from onnxval.source.capture import Call, is_library
from onnxval.source.exported import takes_several_sizes
from onnxval.source.lookup import difference, is_comparable
from onnxval.source.scopes import Scopes
from onnxval.source.user_module import UserModule
from onnxval.source.weights import StoredWeights, is_normalisation

# A convolution, its normalisation and its activation.
_MOST_FUSED = 3


class Blame:
    def __init__(self, module: UserModule, alignment: Alignment, scopes: Scopes):
        self._module, self._alignment, self._scopes = module, alignment, scopes
        self._calls = {call.name: call for call in reversed(alignment.captured.calls)}

    def of(self, found: Break) -> WrongModule:
        owners = list({point.owner.name: point.owner for point in found.chain}.values())
        call, mistake, advice = (
            self._other_order(found)
            or self._other_branch(found)
            or self._random_in_file(found, owners)
            or self._random_in_module(owners)
            or self._other_weights(found, owners)
            or self._with_hints(self._place(found, owners), found)
        )
        others = [each.name for each in owners if each.name != call.name and not _are_nested(call, each)]
        nodes = [node.name or "" for node in found.nodes]
        kind, line = type(call.module).__name__, _line_of(call)
        return WrongModule(call.name, kind, line, nodes, self._describe(found), others, mistake, advice)

    def of_input_names(self, exchanged: dict[str, str], readers: list[ir.Node]) -> WrongModule:
        top, nodes = self._calls[""], [node.name or "" for node in readers]
        text = ", and ".join(f"the file's {name} is the module's {parameter}" for name, parameter in exchanged.items())
        advice = "the inputs have each other's names: give input_names in the order of forward's parameters"
        return WrongModule("", type(top.module).__name__, _line_of(top), nodes, text, [], "order", advice)

    def call_of(self, found: Break) -> Call:
        return self._place(found, list(dict.fromkeys(point.owner for point in found.chain)))

    def _place(self, found: Break, owners: list[Call]) -> Call:
        if not owners:
            return self._owner_of_extra_nodes(found)
        around = _around(owners)
        if around in owners or len(owners) > _MOST_FUSED:
            return around
        return next((each for each in owners if each.module.training and is_normalisation(each.module)), owners[0])

    def _owner_of_extra_nodes(self, found: Break) -> Call:
        """Values cannot tell whether they end one module or begin the next, but names can."""
        named = [self._calls.get(self._scopes.of(node)) for node in found.nodes]  # type: ignore[arg-type]
        if calls := list(filter(None, named)):
            return _around(calls)
        point, calls = found.point, self._alignment.captured.calls
        idle = [call for call in calls if point in call.inputs and point in call.results]
        # Dropout is idle in any export, and so no suspect unless the nodes are random.
        if not any(map(is_random, found.nodes)):
            idle = [call for call in idle if not isinstance(call.module, _DropoutNd)]
        readers = [call for call in calls if point in call.inputs]
        return idle[-1] if idle else readers[-1] if point.is_input else point.owner

    def _describe(self, found: Break) -> str:
        failures = self._alignment.failures
        if not is_comparable(found.actual):
            reasons = (failures[node] for node in [*found.nodes, *failures] if node in failures)
            return f"the module runs, but in the file {next(reasons, 'its output is no tensor')}"
        gap = difference(found.point.value, found.actual)
        if gap.mismatch:
            shapes = list(found.point.value.shape), list(found.actual.shape)
            effect = f"PyTorch gives the shape {shapes[0]} and the file {shapes[1]}"
        elif non_finite := gap.nan_mismatches + gap.inf_mismatches:
            effect = f"{non_finite:,} of {gap.elements:,} elements are NaN or infinite on one side only"
        else:
            worst = f"at {gap.worst_index}, PyTorch gives {gap.expected:.7g} and the file {gap.actual:.7g}"
            effect = f"the output differs by {gap.relative_l2 or gap.size:.2g} (relative); {worst}"
        if found.site.readers is not None and found.chain:
            return f"the file hands its input on unchanged, so {effect}"
        return f"on the same inputs, {effect}"

    # Each of these gives the call to blame, the kind of mistake and a sentence on it.

    def _other_order(self, found: Break) -> tuple[Call, str, str] | None:
        outputs = self._alignment.captured.outputs
        points = self._alignment.anchors.get(found.site.value, ()) if found.output else ()
        if other := next((name for name, point in outputs.items() if point in points), None):
            text = (
                f"the outputs are in another order: the file's {found.output} holds what the module gives for {other}"
            )
            return self._calls[""], "order", text
        return None

    def _other_branch(self, found: Break) -> tuple[Call, str, str] | None:
        """The nodes belong to a module that this run did not call."""
        owner, weights = found.point.owner, self._weights(found)
        idle = {name: each for name, each in self._module.modules.items() if name not in self._calls}
        named = [name for name in map(self._scopes.of, found.nodes) if name in idle]
        # A module such as MultiheadAttention uses its children's weights without calling them.
        inside = set(owner.module.modules()) if found.chain and not owner.host_read else set()
        held = (name for name, each in idle.items() if each not in inside and weights.has_weights_of(each))
        if (other := next(iter(named), None) or next(held, None)) is None or weights.has_weights_of(owner.module):
            return None
        call = next(each for each in owner.lineage() if not each.name or other.startswith(f"{each.name}."))
        where = f", chosen at {_short(call.host_read)}" if call.host_read else ""
        return call, "frozen", f"a branch was frozen by tracing{where}: the file runs {other}, and this run does not"

    def _random_in_file(self, found: Break, owners: list[Call]) -> tuple[Call, str, str] | None:
        if node := next(filter(is_random, found.nodes), None):
            text = f"{node.name} draws random numbers, and the module does not: it was exported in training mode"
            return self._place(found, owners), "training", text
        return None

    def _random_in_module(self, owners: list[Call]) -> tuple[Call, str, str] | None:
        if any(map(is_random, self._alignment.graph.all_nodes())):
            return None
        if call := next((each for each in owners if each.is_random and not each.module.training), None):
            text = "it draws random numbers in eval mode, and the file does not: F.dropout needs training=self.training"
            return call, "training", text
        return None

    def _other_weights(self, found: Break, owners: list[Call]) -> tuple[Call, str, str] | None:
        modules: list[tuple[str, nn.Module]] = []
        for owner in owners:
            inner = owner.module.named_modules(prefix=owner.name)
            modules += [(name, each) for name, each in inner if each is owner.module or self._is_never_called(name)]
        if (changed := self._weights(found).first_changed(modules)) is None:
            return None
        name, text = changed
        call = self._calls.get(name) or Call(name, self._module.modules[name], None, found.point.owner.caller)
        return call, "weights", f"the module has other weights than were exported: {text}"

    def _is_never_called(self, name: str) -> bool:
        return not any(called == name or called.startswith(f"{name}.") for called in self._calls)

    def _with_hints(self, call: Call, found: Break) -> tuple[Call, str | None, str | None]:
        if call.host_read:
            where = _short(call.host_read)
            return call, "frozen", f"likely frozen by tracing: {where} turns a tensor into a Python value or a branch"
        has_other_shape = not is_comparable(found.actual) or found.actual.shape != found.point.value.shape
        if has_other_shape and self._sizes_may_vary(found):
            return call, "frozen", "likely a shape frozen by tracing: look for a size that became a Python number"
        if not found.chain and found.nodes and all(self._scopes.of(node) is None for node in found.nodes):
            return call, None, "the file has these nodes too many; they may also belong to the code that comes next"
        return call, None, None

    def _sizes_may_vary(self, found: Break) -> bool:
        """Whether these nodes may get other sizes than when they were traced."""
        model = self._alignment.interpreter.model
        before = upstream(found.nodes) - set(found.nodes)
        return takes_several_sizes(model) or any(op_of(node).decision for node in before)

    def _weights(self, found: Break) -> StoredWeights:
        alignment = self._alignment
        read: Iterable[ir.Value] = [value for node in found.nodes for value in alignment.reads[node]] or [
            found.site.value
        ]
        constants = {value.name or "": alignment.tensor(value) for value in read if not alignment.varies(value)}
        return StoredWeights(constants, alignment.tolerance, alignment.captured.transformed)


def _around(calls: list[Call]) -> Call:
    """The innermost call that holds them all."""
    return next(outer for outer in calls[0].lineage() if all(outer in each.lineage() for each in calls))


def _are_nested(first: Call, second: Call) -> bool:
    return first in second.lineage() or second in first.lineage()


def _line_of(call: Call) -> str | None:
    """Where its `forward` begins or, for one of PyTorch's own, where the model calls it."""
    code = getattr(inspect.unwrap(call.module.forward), "__code__", None)
    if code is not None and not is_library(code.co_filename):
        return _short(f"{code.co_filename}:{code.co_firstlineno}")
    own = None if code is None else f"{code.co_filename}:{code.co_firstlineno}"
    return _short(line) if (line := call.caller or own) else None


def _short(line: str) -> str:
    """Within its package, or from the working directory."""
    return line.rpartition("site-packages/")[2].removeprefix(f"{Path.cwd()}/")
