"""Which argument of `forward` each of the file's inputs is, and which part of its result each output."""

from __future__ import annotations

import inspect
import itertools
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from scipy.optimize import linear_sum_assignment
from torch import nn

from onnxval.comparison.wording import count, some
from onnxval.errors import InputError
from onnxval.load.model import TensorSpec
from onnxval.numerics.difference import measure
from onnxval.source.structure import Place, describe_place

_MOST_CONVENTIONS = 12
# Two tensors that lie further apart than this, in relative L2, say nothing of being the same one.
UNRELATED = 0.5
_OTHER_SHAPE, _OTHER_KIND = 1.0, 4.0
_BY_POSITION = inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD
_BY_NAME = inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY


@dataclass(frozen=True)
class Convention:
    """The arguments of `forward`, with the name of one of the file's inputs wherever a tensor goes."""

    positional: tuple[Any, ...]
    keywords: Mapping[str, Any]

    def fill(self, tensors: Mapping[str, Any]) -> tuple[list[Any], dict[str, Any]]:
        return _filled(list(self.positional), tensors), _filled(dict(self.keywords), tensors)

    def __str__(self) -> str:
        parts = [*map(_spelled, self.positional), *(f"{key}={_spelled(each)}" for key, each in self.keywords.items())]
        return f"forward({', '.join(parts)})"


def _filled(template: Any, tensors: Mapping[str, Any]) -> Any:
    if isinstance(template, dict):
        return {key: _filled(each, tensors) for key, each in template.items()}
    return [_filled(each, tensors) for each in template] if isinstance(template, list) else tensors[template]


def _spelled(template: Any) -> str:
    if isinstance(template, dict):
        return "{" + ", ".join(f"{key!r}: {each}" for key, each in template.items()) + "}"
    return f"[{', '.join(template)}]" if isinstance(template, list) else str(template)


def conventions(module: nn.Module, names: list[str]) -> list[Convention]:
    """The ways to call the module with the inputs of these names, the likeliest first."""
    found = {str(each): each for each in itertools.islice(_conventions(_parameters(module), names), _MOST_CONVENTIONS)}
    return list(found.values())


def exchanged_inputs(module: nn.Module, convention: Convention) -> dict[str, str]:
    """The inputs that bear the name of one parameter and go to another, for which an input is named too."""
    parameters = [each.name for each in _parameters(module) if each.kind in _BY_POSITION]
    given = {name: to for to, name in zip(parameters, convention.positional, strict=False) if isinstance(name, str)}
    return {name: to for name, to in given.items() if name != to and name in parameters and to in given}


def _parameters(module: nn.Module) -> list[inspect.Parameter]:
    try:
        return list(inspect.signature(module.forward).parameters.values())
    except ValueError:  # TorchScript's have no signature.
        return []


def _conventions(parameters: list[inspect.Parameter], names: list[str]) -> Iterator[Convention]:
    named, rest = _by_name([each.name for each in parameters if each.kind in _BY_NAME], names)
    free = [each for each in parameters if each.kind in (*_BY_POSITION, *_BY_NAME) and each.name not in named]

    def giving(arguments: dict[str, Any]) -> Convention:
        leading = itertools.takewhile(lambda each: each.kind in _BY_POSITION and each.name in arguments, parameters)
        positional = tuple(arguments.pop(each.name) for each in list(leading))
        return Convention(positional, arguments)

    gathered = [giving(named | {free[0].name: each}) for each in (rest, {n: n for n in rest})] if free and rest else []
    annotation = str(free[0].annotation).lower() if free else ""
    yield from (
        gathered[:1] if re.match(r"(typing\.|collections\.abc\.|<class ')?(list|sequence|tuple)", annotation) else ()
    )
    required = {each.name for each in free if each.default is each.empty}
    choices = (
        each for each in itertools.combinations([each.name for each in free], len(rest)) if required <= set(each)
    )
    in_order = (giving(named | dict(zip(chosen, rest, strict=True))) for chosen in choices)
    yield from itertools.islice(in_order, 1)
    yield Convention(tuple(names), {})
    yield from gathered or [Convention((names,), {})]
    if any(each.kind == each.VAR_KEYWORD for each in parameters):
        yield giving(named | {name: name for name in rest})
    yield from in_order


def _by_name(parameters: list[str], names: list[str]) -> tuple[dict[str, Any], list[str]]:
    """The dynamo exporter calls the items of a list `images_0`, and those of a dict `batch_image`."""
    named = {name: name for name in names if name in parameters}
    items: dict[str, dict[str, str]] = defaultdict(dict)
    for name in (name for name in names if name not in named):
        owners = [each for each in parameters if name.startswith(f"{each}_") and each not in named]
        if owners:
            items[owners[0]][name.removeprefix(f"{owners[0]}_")] = name
    # One `input_image` is far more often the whole of `input` than the only item of a dict.
    groups = {
        parameter: list(each.values()) if list(each) == list(map(str, range(len(each)))) else each
        for parameter, each in items.items()
        if len(each) > 1
    }
    taken = {*named, *(name for parameter in groups for name in items[parameter].values())}
    return named | groups, [name for name in names if name not in taken]


def match_outputs(
    specs: list[TensorSpec], results: Mapping[Place, torch.Tensor], graph_outputs: Callable[[], Mapping[str, Any]]
) -> dict[str, Place]:
    """By name, then by position in a tuple, then by value. A name or a position holds even against the values."""
    if len(specs) > len(results):
        raise InputError(
            f"the file has {count(len(specs), 'output')}, but the module returns {count(len(results), 'tensor')}: "
            f"{_advice(specs)}"
        )
    found: dict[str, Place] = {}
    for spec in specs:
        namesakes = [place for place in results if spec.name in _names_of(place)]
        found |= {spec.name: namesakes[0]} if len(namesakes) == 1 else {}
    left, free = [each for each in specs if each.name not in found], [p for p in results if p not in found.values()]
    is_ordered = len(free) == 1 or all(isinstance(key, int) for place in free for key in place)
    if not left or (len(left) == len(free) and is_ordered):
        return found | {spec.name: place for spec, place in zip(left, free, strict=False)}
    values = graph_outputs()
    costs = np.array([[_cost(spec, values.get(spec.name), results[place]) for place in free] for spec in left])
    out_of_order = np.abs(np.subtract.outer(np.arange(len(left)), np.arange(len(free))))
    rows, columns = linear_sum_assignment(costs + 1e-9 * out_of_order)
    for row, column in zip(rows, columns, strict=True):
        rivals = [
            free[at] for at in np.flatnonzero(costs[row] == costs[row, column]) if at == column or at not in columns
        ]
        if costs[row, column] >= UNRELATED and len(rivals) > 1:
            raise InputError(
                f"the file's output {left[row].name!r} equals none of the module's results, and could be "
                f"{some([describe_place(place) for place in rivals])}: {_advice(specs)}"
            )
        found[left[row].name] = free[column]
    return found


def notes_on_outputs(outputs: Mapping[str, Place], results: Sequence[Place]) -> tuple[str, ...]:
    """On results that the file lacks, and on outputs whose order and names would both mislead a reader."""
    notes = []
    if left_out := [describe_place(place) for place in results if place not in outputs.values()]:
        notes.append(f"not in the file, and so not compared: the module's {some(left_out)}")
    unnamed = {name: place for name, place in outputs.items() if name not in _names_of(place)}
    if list(unnamed.values()) != sorted(unnamed.values(), key=results.index):
        pairs = [f"{name} is {describe_place(place)}" for name, place in unnamed.items()]
        notes.append(f"the file's outputs are in another order than the module's: {some(pairs)}")
    return tuple(notes)


def _names_of(place: Place) -> list[str]:
    """A position is no name, although TorchScript numbers the outputs that were given none."""
    return [str(place[-1]), ".".join(map(str, place))] if place and isinstance(place[-1], str) else []


def _cost(spec: TensorSpec, value: Any, result: torch.Tensor) -> float:
    """`value` is None where the graph could not be run."""
    shape = spec.shape if value is None else tuple(np.shape(value))
    is_float = spec.dtype is not None and spec.dtype.kind not in "iub"
    if is_float != result.is_floating_point() or (shape is not None and len(shape) != result.ndim):
        return _OTHER_KIND
    other = sum(isinstance(size, int) and size != own for size, own in zip(shape or (), result.shape, strict=False))
    if other or value is None:
        return UNRELATED + _OTHER_SHAPE * other / max(result.ndim, 1)
    return min(measure("", result.cpu(), value).size, UNRELATED)


def _advice(specs: list[TensorSpec]) -> str:
    return f"pass a module whose forward returns ({', '.join(spec.name for spec in specs)}), in this order"
