"""Marking and loading a user's own kernels. Importing this module does not import torch."""

from __future__ import annotations

import inspect
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar

from onnxval.errors import InputError
from onnxval.load.user_code import load_module

if TYPE_CHECKING:
    from onnxval.interpreter.kernel_calls import KernelTable

Function = TypeVar("Function", bound=Callable[..., Any])
_MARK = "onnxval_targets"
_USAGE = 'write @onnxval.kernel("Resize"), @onnxval.kernel(inputs=[...], outputs=[...]) or @onnxval.kernel(pattern=...)'
# The fused kernels that a file marks while it loads. A loop may define several under one name.
_marked: ContextVar[list[Callable[..., Any]]] = ContextVar("marked")


class KernelError(Exception):
    """A user's kernel failed. The message names its file and line."""


class Misconduct(Exception):
    """A user's kernel did what would corrupt a real runtime's run. With `results`, this run can go on unharmed."""

    def __init__(self, deed: str, results: list[Any]):
        super().__init__(deed)
        self.results = results


@dataclass(frozen=True)
class EveryNode:
    domain: str
    op_type: str

    def __str__(self) -> str:
        return f"{self.domain}.{self.op_type}".lstrip(".")


@dataclass(frozen=True)
class NodesBetween:
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]


@dataclass(frozen=True)
class EveryMatch:
    pattern: Any


Target: TypeAlias = EveryNode | NodesBetween | EveryMatch


@dataclass(frozen=True)
class FusedKernel:
    function: Callable[..., Any]
    target: NodesBetween | EveryMatch

    def __str__(self) -> str:
        return getattr(self.function, "__name__", type(self.function).__name__)


def kernel(
    op_type: str | None = None,
    domain: str = "",
    *,
    inputs: Sequence[str] | None = None,
    outputs: Sequence[str] | None = None,
    pattern: Any = None,
) -> Callable[[Function], Function]:
    """Mark a function as a kernel of the `triton` provider, in place of one of these:

    `op_type`: every node of that operator. The function gets the node's inputs by position (None if omitted), and the
    attributes that the node states as keywords. A parameter `node_name` gets the node's name, and `opset` the opset
    of its domain, on which the defaults of unstated attributes may depend.

    `inputs` and `outputs`: all the nodes between the tensors of those names. The function gets the `inputs`.

    `pattern`: every match of a pattern function or `Pattern` of onnxscript's rewriter. The function gets what the
    pattern's parameters stand for.

    Tensors come as contiguous torch tensors that it must not write to. It returns a tensor of the type that the
    graph has there, or a tuple for several outputs.
    """
    target = _target(op_type, domain, inputs, outputs, pattern)

    def mark(function: Function) -> Function:
        setattr(function, _MARK, [*_targets(function), target])
        if not isinstance(target, EveryNode):
            _marked.get([]).append(function)
        return function

    return mark


def _target(op_type: Any, domain: str, inputs: Any, outputs: Any, pattern: Any) -> Target:
    given = [op_type is not None, inputs is not None or outputs is not None, pattern is not None]
    if sum(given) != 1 or not isinstance(op_type, str | None):
        raise InputError(f"onnxval.kernel needs an operator's name, two lists of tensors or a pattern: {_USAGE}")
    if op_type is not None:
        return EveryNode("" if domain == "ai.onnx" else domain, op_type)
    if pattern is not None:
        return EveryMatch(pattern)
    return NodesBetween(_names(inputs, "inputs"), _names(outputs, "outputs"))


def _names(names: Any, keyword: str) -> tuple[str, ...]:
    names = [names] if isinstance(names, str) else names
    if not isinstance(names, Sequence) or not names or not all(name and isinstance(name, str) for name in names):
        raise InputError(f"onnxval.kernel needs a list of tensors' names for {keyword}, not {names!r}")
    return tuple(names)


def _targets(function: Any) -> list[Target]:
    function = function.__func__ if inspect.ismethod(function) else function
    return list(inspect.getattr_static(function, _MARK, []))


def kernels_from(given: Any) -> KernelTable:
    """From whatever `kernels=` takes."""
    return load_kernels(given) if isinstance(given, str | os.PathLike) else table_of(given)


def load_kernels(path: str | os.PathLike[str]) -> KernelTable:
    marked: list[Callable[..., Any]] = []
    token = _marked.set(marked)
    try:
        module = load_module(path)
    finally:
        _marked.reset(token)
    own = [function for function in marked if getattr(function, "__module__", None) == module.__name__]
    found = [(target, function) for function in [*own, *vars(module).values()] for target in _targets(function)]
    if not found:
        raise InputError(f'{path} holds no kernel: mark one with a decorator such as @onnxval.kernel("Resize")')
    return _table(found, str(path))


def table_of(kernels: Mapping[Any, Callable[..., Any]] | Iterable[Callable[..., Any]]) -> KernelTable:
    """Marked functions, or a mapping whose keys are patterns or operators: `Resize`, `com.microsoft.Gelu`.

    A function that is marked as a fused kernel stays one under any key.
    """
    if isinstance(kernels, Mapping):
        return _table([(target, kernels[key]) for key in kernels for target in _targets_under(key, kernels[key])])
    functions = list(kernels) if isinstance(kernels, Iterable) else [kernels]
    for function in functions:
        if not _targets(function):
            raise InputError(f"{getattr(function, '__name__', repr(function))} is not marked as a kernel: {_USAGE}")
    return _table([(target, function) for function in functions for target in _targets(function)])


def _targets_under(key: Any, function: Any) -> Sequence[Target]:
    if not callable(function):
        raise InputError(f"the kernel for {key} is {type(function).__name__}, not a function")
    if not isinstance(key, str):
        return [EveryMatch(key)]
    domain, _, op_type = key.rpartition(".")
    fused = [target for target in _targets(function) if not isinstance(target, EveryNode)]
    return _targets(function) if fused else [EveryNode(domain, op_type)]


def _table(found: Sequence[tuple[Target, Callable[..., Any]]], source: str = "kernels=") -> KernelTable:
    from onnxval.interpreter.kernel_calls import KernelTable

    operators: dict[EveryNode, Callable[..., Any]] = {}
    fused: list[FusedKernel] = []
    for target, function in found:
        if isinstance(target, EveryNode):
            if operators.setdefault(target, function) is not function:
                raise InputError(f"{source} has two kernels for {target.op_type}: keep one")
        elif FusedKernel(function, target) not in fused:
            fused.append(FusedKernel(function, target))
    return KernelTable(operators, fused)
