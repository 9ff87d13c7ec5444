"""A user's own kernels, as a table to lay over the built-in ones. Importing this module does not import torch."""

from __future__ import annotations

import inspect
import math
import os
import traceback
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

from onnxval.errors import InputError
from onnxval.load.user_code import load_module

if TYPE_CHECKING:
    import onnx_ir as ir

    from onnxval.ops import Table

Function = TypeVar("Function", bound=Callable[..., Any])
_MARK = "onnxval_operators"


class KernelError(Exception):
    """A user's kernel failed. The message names its file and line."""


class Misconduct(Exception):
    """A user's kernel did what would corrupt a real runtime's run. With `results`, this run can go on unharmed."""

    def __init__(self, deed: str, results: list[Any]):
        super().__init__(deed)
        self.results = results


def kernel(op_type: str, domain: str = "") -> Callable[[Function], Function]:
    """Mark a function in a `--kernels` file as the `triton` provider's kernel for an operator.

    It gets the node's inputs by position, as contiguous torch tensors that it must not write to (None if omitted), and
    the attributes that the node states as keywords. It returns a tensor of the node's type, or a tuple for several
    outputs. A parameter `node_name` gets the node's name, and `opset` the opset of its domain, on which the defaults
    of unstated attributes may depend.
    """
    if not isinstance(op_type, str):
        raise InputError('onnxval.kernel needs the operator\'s name: write @onnxval.kernel("Resize")')

    def mark(function: Function) -> Function:
        setattr(function, _MARK, [*getattr(function, _MARK, []), ("" if domain == "ai.onnx" else domain, op_type)])
        return function

    return mark


def load_kernels(path: str | os.PathLike[str]) -> Table:
    found: dict[tuple[str, str], Callable[..., Any]] = {}
    for function in vars(load_module(path)).values():
        for key in inspect.getattr_static(function, _MARK, []):
            if found.setdefault(key, function) is not function:
                raise InputError(f"{path} has two kernels for {key[1]}: keep one")
    if not found:
        raise InputError(f'{path} holds no kernel: mark one with a decorator such as @onnxval.kernel("Resize")')
    return _table(found)


def table_of(kernels: Mapping[str, Callable[..., Any]]) -> Table:
    """Keys are operator types, with any domain in front: `Resize`, `com.microsoft.Gelu`."""
    for name, function in kernels.items():
        if not callable(function):
            raise InputError(f"the kernel for {name} is {type(function).__name__}, not a function")
    return _table({(name.rpartition(".")[0], name.rpartition(".")[2]): kernels[name] for name in kernels})


def _table(kernels: Mapping[tuple[str, str], Callable[..., Any]]) -> Table:
    from onnxval.ops import Op, Table
    from onnxval.ops.core.element_types import tensors_only

    ops = (Op(name, _guarded(code), domain=domain, types=tensors_only) for (domain, name), code in kernels.items())
    return Table(ops, newest=math.inf)


def _guarded(function: Callable[..., Any]) -> Callable[..., Any]:
    """A kernel that does not fit its node is an error, where a built-in one would give way to the next layer."""
    import torch

    from onnxval.interpreter.kernel_rules import check_rules
    from onnxval.ops import Unsupported

    def own_copy(value: Any) -> Any:
        # The originals are read by other nodes, and may be mapped read-only.
        if isinstance(value, list):
            return [own_copy(item) for item in value]
        return None if value is None else value.clone(memory_format=torch.contiguous_format)

    parameters = inspect.signature(function).parameters if inspect.isfunction(function) else ()

    def call(*inputs: Any, output_count: int, device: Any, node: ir.Node, **attributes: Any) -> Any:
        facts = {"node_name": node.name, "opset": node.version}
        attributes |= {name: fact for name, fact in facts.items() if name in parameters}
        lent = [own_copy(value) for value in inputs]
        try:
            returned = function(*lent, **attributes)
            if torch.device(device).type == "cuda":
                torch.cuda.synchronize(device)  # or a bad access would surface at some later node
        except Unsupported:
            raise
        except (Exception, SystemExit) as error:
            place = _place(function, traceback.extract_tb(error.__traceback__))
            raise KernelError(f"the kernel at {place} raised {type(error).__name__}: {error}") from error
        several = isinstance(returned, tuple) or (isinstance(returned, list) and output_count > 1)
        results = tuple(returned) if several else (returned,)
        if len(results) < output_count:
            raise KernelError(f"the kernel at {_place(function)} returned {len(results)} of {output_count} outputs")
        for result in results[:output_count]:
            for item in result if isinstance(result, list) else [result]:
                if not isinstance(item, torch.Tensor):
                    raise KernelError(f"the kernel at {_place(function)} returned {type(item).__name__}, not a tensor")
        # Copied too, since a kernel may reuse its output buffer at the next node.
        outputs = [own_copy(x if isinstance(x, list) else x.detach().to(device)) for x in results[:output_count]]
        deed, outputs = check_rules(node, inputs, lent, outputs)
        if deed is not None:
            raise Misconduct(f"the kernel at {_place(function)} {deed}", outputs)
        return tuple(outputs)

    return call


def _place(function: Callable[..., Any], frames: Sequence[traceback.FrameSummary] = ()) -> str:
    """The innermost line of the kernel's own file among the frames, or else the kernel's first line."""
    code = getattr(inspect.unwrap(function), "__code__", None)
    if code is None:
        return repr(function)
    lines = [frame.lineno for frame in frames if frame.filename == code.co_filename]
    return f"{code.co_filename}:{lines[-1] if lines else code.co_firstlineno}"
