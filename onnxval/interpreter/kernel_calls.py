"""Calling a user's kernel in guarded memory, and holding it to the rules."""

from __future__ import annotations

import inspect
import math
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import onnx_ir as ir
import torch

from onnxval.interpreter.declared_types import declared_types
from onnxval.interpreter.guard_bands import OTHER_POISON, POISON, GuardedMemory, holds_poison
from onnxval.interpreter.user_kernels import EveryNode, FusedKernel, KernelError, Misconduct
from onnxval.numerics.convert import Device
from onnxval.numerics.difference import same_bits
from onnxval.ops import Op, Table, Unsupported
from onnxval.ops.core.element_types import tensors_only


class KernelTable(Table):
    """A user's kernels for operators, as a table to lay over the built-in ones, and their `fused` kernels."""

    def __init__(self, operators: Mapping[EveryNode, Callable[..., Any]], fused: Sequence[FusedKernel]):
        ops = (
            Op(target.op_type, _as_semantics(function), domain=target.domain, types=tensors_only)
            for target, function in operators.items()
        )
        super().__init__(ops, newest=math.inf)
        self.operators, self.fused = list(operators), list(fused)


def _as_semantics(function: Callable[..., Any]) -> Callable[..., Any]:
    """A kernel that does not fit its node is an error, where a built-in one would give way to the next layer."""

    def semantics(*inputs: Any, device: Device, node: ir.Node, **attributes: Any) -> tuple[Any, ...]:
        call = KernelCall(function, [node], node.inputs, node.outputs, device)
        return tuple(call.run(inputs, attributes, dict(zip(node.inputs, inputs, strict=False))))

    return semantics


@dataclass(frozen=True)
class KernelCall:
    """A function in place of `nodes`. `inputs` are the graph's tensors for its arguments, and None for other ones."""

    function: Callable[..., Any]
    nodes: Sequence[ir.Node]
    inputs: Sequence[ir.Value | None]
    outputs: Sequence[ir.Value]
    device: Device

    def run(self, arguments: Sequence[Any], attributes: Mapping[str, Any], read: Mapping[Any, Any]) -> list[Any]:
        """The outputs, or else Misconduct with them put right. `read` has all that the nodes take from outside."""
        memory = GuardedMemory(POISON)
        lent = memory.lend(list(arguments))
        returned = self._invoke(memory, lent, attributes)
        described = [*_described("input", self.inputs, lent), *_described("output", self.outputs, returned)]
        deeds = [f"wrote out of bounds: {overrun}" for overrun in memory.overruns(described)]
        deeds += [
            f"overwrote its input {value.name}, which other nodes or the caller may still read"
            for value, before, after in zip(self.inputs, arguments, lent, strict=False)
            if value is not None and not same_bits(before, after)
        ]
        results = [_own_copy(each, self.device) for each in returned]
        for position, unwritten in self._never_written(returned, arguments, attributes):
            count, first = int(unwritten.sum()), unwritten.nonzero()[0].tolist()
            deeds.append(
                f"left {count:,} of {unwritten.numel():,} elements of {self.outputs[position].name} never written, "
                f"the first at {first}"
            )
            # Poison would make later nodes fail, as an index for instance.
            results[position] = torch.where(unwritten, results[position].new_zeros(()), results[position])
        for position, wanted in enumerate(declared_types(self.nodes, read, self.outputs)):
            if isinstance(made := results[position], torch.Tensor) and wanted not in (None, made.dtype):
                actual, declared = (str(dtype).removeprefix("torch.") for dtype in (made.dtype, wanted))
                who = "node" if len(self.nodes) == 1 else "graph"
                deeds.append(
                    f"returned {actual} for {self.outputs[position].name}, which the {who} declares as {declared}"
                )
                results[position] = made.to(wanted)
        if deeds:
            raise Misconduct(f"the kernel at {self._place()} {'; it also '.join(deeds[:3])}", results)
        return results

    def _invoke(self, memory: GuardedMemory, lent: Sequence[Any], attributes: Mapping[str, Any]) -> list[Any]:
        parameters = inspect.signature(self.function).parameters if inspect.isfunction(self.function) else ()
        facts = {"node_name": self.nodes[-1].name, "opset": self.nodes[-1].version}
        keywords = {**attributes, **{name: fact for name, fact in facts.items() if name in parameters}}
        try:
            with memory:
                returned = self.function(*lent, **keywords)
            if torch.device(self.device).type == "cuda":
                torch.cuda.synchronize(self.device)  # or a bad access would surface at some later node
        except Unsupported:
            raise
        except (Exception, SystemExit) as error:
            place = self._place(traceback.extract_tb(error.__traceback__))
            raise KernelError(f"the kernel at {place} raised {type(error).__name__}: {error}") from error
        count = len(self.outputs)
        several = isinstance(returned, tuple) or (isinstance(returned, list) and count > 1)
        results = list(returned)[:count] if several else [returned]
        if len(results) < count:
            raise KernelError(f"the kernel at {self._place()} returned {len(results)} of {count} outputs")
        for item in (item for result in results for item in _items(result)):
            if not isinstance(item, torch.Tensor):
                raise KernelError(f"the kernel at {self._place()} returned {type(item).__name__}, not a tensor")
        return [result if isinstance(result, list) else result.detach() for result in results]

    def _never_written(
        self, returned: Sequence[Any], arguments: Sequence[Any], attributes: Mapping[str, Any]
    ) -> Iterator[tuple[int, torch.Tensor]]:
        """A right result may have the poison's bits, so a suspect must also follow another poison in a second call."""
        poisoned = {i: holds_poison(each, POISON) for i, each in enumerate(returned) if torch.is_tensor(each)}
        if not any(elements.any() for elements in poisoned.values()):
            return
        memory = GuardedMemory(OTHER_POISON)
        again = self._invoke(memory, memory.lend(list(arguments)), attributes)
        for position, first in poisoned.items():
            second = holds_poison(again[position], OTHER_POISON)
            if first.shape == second.shape and (both := first & second).any():
                yield position, both.to(self.device)

    def _place(self, frames: Sequence[traceback.FrameSummary] = ()) -> str:
        """The innermost line of the kernel's own file among the frames, or else the kernel's first line."""
        code = getattr(inspect.unwrap(self.function), "__code__", None)
        if code is None:
            return repr(self.function)
        lines = [frame.lineno for frame in frames if frame.filename == code.co_filename]
        return f"{code.co_filename}:{lines[-1] if lines else code.co_firstlineno}"


def _items(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _described(role: str, values: Sequence[ir.Value | None], tensors: Sequence[Any]) -> list[tuple[str, torch.Tensor]]:
    pairs = zip(values, tensors, strict=False)
    return [(f"its {role} {value.name}", item) for value, each in pairs if value is not None for item in _items(each)]


def _own_copy(value: Any, device: Device) -> Any:
    """A kernel may reuse its output buffer at the next node."""
    if isinstance(value, list):
        return [_own_copy(item, device) for item in value]
    return value.detach().to(device, memory_format=torch.contiguous_format, copy=True)
