"""The tensors inside what modules take and return: tuples, dicts, transformers' outputs and other records."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from types import ModuleType
from typing import Any, TypeAlias

import torch

# The keys and positions that lead to a tensor.
Place: TypeAlias = tuple[str | int, ...]
_DEEPEST = 8


def tensors_in(value: Any, place: Place = (), numbers: bool = False) -> Iterator[tuple[Place, torch.Tensor]]:
    """In the order in which the exporters flatten them. With `numbers`, a Python number counts as a tensor."""
    if isinstance(value, torch.Tensor):
        if value.layout == torch.strided and not value.is_nested:
            yield place, value
    elif isinstance(value, int | float):
        yield from [(place, torch.tensor(value))] if numbers else ()
    elif len(place) < _DEEPEST:
        is_plain = isinstance(value, Mapping | list | tuple)
        for key, item in _items(value):
            yield from tensors_in(item, (*place, key), numbers and is_plain)


def _items(value: Any) -> list[tuple[str | int, Any]]:
    if isinstance(value, Mapping):
        return [(str(key), item) for key, item in value.items()]
    if isinstance(value, list | tuple):
        return list(zip(getattr(value, "_fields", range(len(value))), value, strict=True))
    if callable(value) or isinstance(value, ModuleType):
        return []
    slots = [(name, getattr(value, name, None)) for name in getattr(value, "__slots__", ())]
    return [*getattr(value, "__dict__", {}).items(), *slots]


def describe_place(place: Place) -> str:
    return "result" + "".join(f"[{key!r}]" for key in place)
