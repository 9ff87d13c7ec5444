"""One run of a module, with a copy of each tensor that went into or came out of a submodule, and what it came from."""

from __future__ import annotations

import functools
import linecache
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from types import FrameType
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from onnxval.source.rounding import float_types, tolerance_for
from onnxval.source.structure import Place, tensors_in
from onnxval.source.user_module import UserModule
from onnxval.source.weights import holds_values

_LIBRARIES = str(Path(torch.__file__).parent / "_")[:-1], str(Path(__file__).parent / "_")[:-1]
# These hand a tensor's values to Python, where a trace cannot follow.
_HOST_READS = {"__bool__", "__int__", "__float__", "__index__", "__array__", "item", "tolist", "numpy", "is_nonzero"}


@dataclass(eq=False)
class Call:
    """`caller` is the line that called it, and `host_read` the first at which it read a tensor into Python.

    It `is_random` if its own code, and not only a submodule's, drew a number.
    """

    name: str
    module: nn.Module
    parent: Call | None
    caller: str | None
    inputs: list[Point] = field(default_factory=list)
    results: list[Point] = field(default_factory=list)
    host_read: str | None = None
    is_random: bool = False

    def lineage(self) -> list[Call]:
        """This call, and those around it from the inside out."""
        return [self, *(self.parent.lineage() if self.parent else ())]


@dataclass(eq=False)
class Point:
    """A tensor at a module's boundary. `owner` is the innermost call that made it, from the points `sources`.

    It `varies` if it depends on the model's inputs. `tolerance` is that of the float types in use until then.
    The same tensor with its axes in the file's order is a point too, with the module's own as its `original`.
    """

    index: int
    value: torch.Tensor
    owner: Call
    sources: frozenset[Point]
    varies: bool
    is_input: bool = False
    tolerance: float = 0.0
    original: Point | None = None


@dataclass(frozen=True)
class Capture:
    """Points are in the order of time, and `outputs` by the file's names. `is_random` if the run drew any number.

    `transformed` has the `id` of each weight from which the module computes another, which a file may hold instead.
    """

    points: list[Point]
    calls: list[Call]
    outputs: dict[str, Point]
    is_random: bool
    transformed: set[int]


def capture(
    module: UserModule, positional: list[Any], keywords: dict[str, Any], outputs: Mapping[str, Place]
) -> Capture:
    recorder = _Recorder(module)
    with ExitStack() as hooks:
        for name, each in module.modules.items():
            if name and not isinstance(each, torch.jit.ScriptModule):
                enter = functools.partial(recorder.enter, name)
                hooks.enter_context(each.register_forward_pre_hook(enter, prepend=True, with_kwargs=True))
                hooks.enter_context(each.register_forward_hook(recorder.leave, always_call=True))
        recorder.enter("", module.root, positional, keywords)
        with recorder:
            result = module.root(*positional, **keywords)
    top = recorder.calls[0]
    recorder.note_draws()
    results = {place: recorder.point(tensor, top) for place, tensor in tensors_in(result, numbers=True)}
    top.results = [results[place] for place in outputs.values()]
    is_random = any(call.is_random for call in recorder.calls)
    named = dict(zip(outputs, top.results, strict=True))
    return Capture(recorder.points, recorder.calls, named, is_random, recorder.transformed)


def behind(points: Iterable[Point], stops: Callable[[Point], bool]) -> tuple[list[Point], set[Point]]:
    """These points and all that they came from, in order, up to those at which it `stops`; and those."""
    stack = list(points)
    inside, border = set(stack), set[Point]()
    while stack:
        for source in stack.pop().sources - inside - border:
            (border if stops(source) else inside).add(source)
            stack += [source] * (source in inside)
    return sorted(inside, key=lambda point: point.index), border


class _Recorder(TorchFunctionMode):
    """As a mode it sees every operation between the hooks, and so knows what each tensor was computed from."""

    def __init__(self, module: UserModule):
        super().__init__()
        self.points: list[Point] = []
        self.calls: list[Call] = []
        self.transformed: set[int] = set()
        self._open: list[Call] = []
        self._module, self._random_state = module, module.random_state()
        self._float_types: set[torch.dtype] = set()
        self._device, self._is_paused = module.judging_device, False
        self._seen, self._sources = WeakIdKeyDictionary(), WeakIdKeyDictionary()
        # By the tensor that they are views of, what was written through views.
        self._written = WeakIdKeyDictionary()
        for each in module.modules.values():
            stored = (*vars(each).values(), *each.parameters(recurse=False), *each.buffers(recurse=False))
            self._sources.update((tensor, frozenset()) for tensor in stored if isinstance(tensor, torch.Tensor))

    def enter(self, name: str, module: nn.Module, positional: Any, keywords: Any) -> None:
        parent = self._open[-1] if self._open else None
        call = Call(name, module, parent, _line_of(sys._getframe()) if parent else None)
        self._is_paused = True
        self.note_draws()
        call.inputs = [self.point(each, parent or call, not parent) for _, each in tensors_in((positional, keywords))]
        self._is_paused = False
        self.calls.append(call)
        self._open.append(call)

    def leave(self, module: nn.Module, positional: Any, result: Any) -> None:
        self._is_paused = True
        self.note_draws()
        call = self._open.pop()
        call.results = [self.point(tensor, call) for _, tensor in tensors_in(result)]
        self._is_paused = False

    def note_draws(self) -> None:
        before, self._random_state = self._random_state, self._module.random_state()
        if not torch.equal(before, self._random_state):
            self._open[-1].is_random = True

    def point(self, tensor: torch.Tensor, owner: Call, is_input: bool = False) -> Point:
        known: Point | None = self._seen.get(tensor)
        # An in-place operation may have written to it since, which is also why a copy is kept.
        if known is not None and torch.equal(known.value, tensor.to(self._device)):
            return known
        sources = frozenset() if is_input else self._sources_of(tensor)
        value = tensor.detach().to(self._device, copy=True, memory_format=torch.contiguous_format)
        varies = is_input or any(each.varies for each in sources)
        self._float_types |= float_types([value])
        tolerance = tolerance_for(self._float_types)
        self._seen[tensor] = point = Point(len(self.points), value, owner, sources, varies, is_input, tolerance)
        self._sources[tensor] = frozenset([point])
        self._written.pop(tensor, None)
        self.points.append(point)
        return point

    def _sources_of(self, tensor: torch.Tensor) -> frozenset[Point]:
        # What was made out of sight, by NumPy or TorchScript, is taken to come from the latest point.
        own: frozenset[Point] = self._sources.get(tensor, frozenset(self.points[-1:]))
        return own.union(self._written.get(tensor if tensor._base is None else tensor._base, ()))

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = function(*args, **(kwargs or {})), getattr(function, "__name__", "")
        made = [args[0]] if name == "__setitem__" else list(_operands([result]))
        if self._is_paused or not (made or name in _HOST_READS):
            return result
        read = list(_operands([*args, *(kwargs or {}).values()]))
        sources = frozenset[Point]().union(*map(self._sources_of, read))
        self._float_types |= float_types(made)
        if not any(each.varies for each in sources):
            self._note_transformed(read, made)
        elif name in _HOST_READS and (line := _line_of(sys._getframe())) and not _is_assertion(line):
            self._open[-1].host_read = self._open[-1].host_read or line
        for tensor in made:
            is_written = name.endswith("_") or "out" in (kwargs or {})
            if any(tensor is each for each in read) and not is_written and name != "__setitem__":
                continue
            self._sources[tensor] = sources
            if tensor._base is not None and any(tensor is each for each in read):
                self._written[tensor._base] = sources
        return result

    def _note_transformed(self, read: list[torch.Tensor], made: list[torch.Tensor]) -> None:
        """A view or a choice of rows is still the weight."""
        bases = (each if each._base is None else each._base for each in read)
        for weight in (each for each in bases if isinstance(each, nn.Parameter) and id(each) not in self.transformed):
            if not all(each._base is weight or holds_values([weight], each) for each in made):
                self.transformed.add(id(weight))


def _is_assertion(line: str) -> bool:
    """A check that passed chose no branch."""
    file, _, number = line.rpartition(":")
    return linecache.getline(file, int(number)).lstrip().startswith("assert ")


def _operands(values: Iterable[Any]) -> Iterator[torch.Tensor]:
    for value in values:
        if isinstance(value, torch.Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from _operands(value)


def _line_of(frame: FrameType | None) -> str | None:
    """The innermost line of the model's own code on the stack."""
    while frame is not None and frame.f_code is not capture.__code__:
        if not is_library(frame.f_code.co_filename):
            return f"{frame.f_code.co_filename}:{frame.f_lineno}"
        frame = frame.f_back
    return None


def is_library(file: str) -> bool:
    return file.startswith(_LIBRARIES)
