"""Sequences, which are lists, and optionals, which are None when empty."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from torch import Tensor

from onnxval.numerics.convert import Device
from onnxval.ops.core.allowances import exact_only, from_shapes
from onnxval.ops.core.element_types import as_given, tensors_only
from onnxval.ops.core.geometry import ints
from onnxval.ops.core.record import Op


def _position(position: Tensor | None, sequence: list[Any], last: int) -> int:
    index = last if position is None else int(position)
    if not -len(sequence) <= index <= last or last < 0:
        raise IndexError(f"position {index} is out of range for a sequence of {len(sequence)}")
    return index + len(sequence) if index < 0 else index


def sequence_empty(*, dtype: int = 1) -> list[Any]:
    return []


def sequence_construct(*items: Any) -> list[Any]:
    return list(items)


def sequence_length(sequence: list[Any], *, device: Device = "cpu") -> Tensor:
    return torch.tensor(len(sequence), device=device)


def sequence_at(sequence: list[Any], position: Tensor) -> Any:
    return sequence[_position(position, sequence, len(sequence) - 1)]


def sequence_insert(sequence: list[Any], item: Any, position: Tensor | None = None) -> list[Any]:
    index = _position(position, sequence, len(sequence))
    return [*sequence[:index], item, *sequence[index:]]


def sequence_erase(sequence: list[Any], position: Tensor | None = None) -> list[Any]:
    index = _position(position, sequence, len(sequence) - 1)
    return [*sequence[:index], *sequence[index + 1 :]]


def split_to_sequence(x: Tensor, split: Tensor | None = None, *, axis: int = 0, keepdims: int = 1) -> list[Tensor]:
    if split is None:
        return [part.unsqueeze(axis) if keepdims else part for part in x.unbind(axis)]
    if split.ndim:
        return list(x.split(ints(split), axis))
    return list(x.split(int(split), axis)) if x.shape[axis] else []


def concat_from_sequence(sequence: list[Tensor], *, axis: int, new_axis: int = 0) -> Tensor:
    return (torch.stack if new_axis else torch.cat)(sequence, axis)


def optional(value: Any = None, *, type: Any = None) -> Any:
    return value


def optional_has_element(value: Any = None, *, device: Device = "cpu") -> Tensor:
    return torch.tensor(value is not None, device=device)


def optional_get_element(value: Any) -> Any:
    if value is None:
        raise ValueError("the optional is empty")
    return value


_container = partial(Op, since=11, types=as_given, allowance=exact_only)

OPS = [
    _container("SequenceEmpty", sequence_empty, allowance=from_shapes),
    _container("SequenceConstruct", sequence_construct),
    _container("SequenceLength", sequence_length, allowance=from_shapes),
    _container("SequenceAt", sequence_at, host=(1,)),
    _container("SequenceInsert", sequence_insert, host=(2,)),
    _container("SequenceErase", sequence_erase, host=(1,)),
    _container("SplitToSequence", split_to_sequence, host=(1,), types=tensors_only),
    _container("ConcatFromSequence", concat_from_sequence, types=tensors_only),
    _container("Optional", optional, since=15),
    _container("OptionalHasElement", optional_has_element, since=15, allowance=from_shapes),
    _container("OptionalGetElement", optional_get_element, since=15),
]
