"""Sequences, which are lists, and optionals, which are None when empty."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from onnxval.interpreter.element_types import as_given, tensors_only
from onnxval.interpreter.geometry import ints
from onnxval.interpreter.table import operator
from onnxval.interpreter.tensors import Device


def _position(position: Tensor | None, sequence: list[Any], last: int) -> int:
    index = last if position is None else int(position)
    if not -len(sequence) <= index <= last or last < 0:
        raise IndexError(f"position {index} is out of range for a sequence of {len(sequence)}")
    return index + len(sequence) if index < 0 else index


@operator("SequenceEmpty", since=11, types=as_given)
def sequence_empty(*, dtype: int = 1) -> list[Any]:
    return []


@operator("SequenceConstruct", since=11, types=as_given)
def sequence_construct(*items: Any) -> list[Any]:
    return list(items)


@operator("SequenceLength", since=11, types=as_given)
def sequence_length(sequence: list[Any], *, device: Device = "cpu") -> Tensor:
    return torch.tensor(len(sequence), device=device)


@operator("SequenceAt", since=11, host=(1,), types=as_given)
def sequence_at(sequence: list[Any], position: Tensor) -> Any:
    return sequence[_position(position, sequence, len(sequence) - 1)]


@operator("SequenceInsert", since=11, host=(2,), types=as_given)
def sequence_insert(sequence: list[Any], item: Any, position: Tensor | None = None) -> list[Any]:
    index = _position(position, sequence, len(sequence))
    return [*sequence[:index], item, *sequence[index:]]


@operator("SequenceErase", since=11, host=(1,), types=as_given)
def sequence_erase(sequence: list[Any], position: Tensor | None = None) -> list[Any]:
    index = _position(position, sequence, len(sequence) - 1)
    return [*sequence[:index], *sequence[index + 1 :]]


@operator("SplitToSequence", since=11, host=(1,), types=tensors_only)
def split_to_sequence(x: Tensor, split: Tensor | None = None, *, axis: int = 0, keepdims: int = 1) -> list[Tensor]:
    if split is None:
        return [part.unsqueeze(axis) if keepdims else part for part in x.unbind(axis)]
    if split.ndim:
        return list(x.split(ints(split), axis))
    return list(x.split(int(split), axis)) if x.shape[axis] else []


@operator("ConcatFromSequence", since=11, types=tensors_only)
def concat_from_sequence(sequence: list[Tensor], *, axis: int, new_axis: int = 0) -> Tensor:
    return (torch.stack if new_axis else torch.cat)(sequence, axis)


@operator("Optional", since=15, types=as_given)
def optional(value: Any = None, *, type: Any = None) -> Any:
    return value


@operator("OptionalHasElement", since=15, types=as_given)
def optional_has_element(value: Any = None, *, device: Device = "cpu") -> Tensor:
    return torch.tensor(value is not None, device=device)


@operator("OptionalGetElement", since=15, types=as_given)
def optional_get_element(value: Any) -> Any:
    if value is None:
        raise ValueError("the optional is empty")
    return value
