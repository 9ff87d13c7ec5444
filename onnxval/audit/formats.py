"""Recognising TF32, float16 or bfloat16 in the errors of a side that does not say which it uses.

An error of the right size proves little, since a small fault has it too. So the format must have left its mark.
Declared or not, it accounts only for as much error as rounding to it really gives.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, Literal, TypeAlias

import torch

from onnxval.arithmetic import FORMATS
from onnxval.audit.findings import Finding, Right, Wrong
from onnxval.audit.steps import Step
from onnxval.numerics.difference import is_float
from onnxval.ops import Trait, op_of, oracle
from onnxval.ops.oracle import Estimate
from onnxval.report import OwnError

Rounding: TypeAlias = Callable[[torch.Tensor], torch.Tensor]
_HALVES = {"f16": torch.float16, "bf16": torch.bfloat16}
# A float32 number fits a half type by chance once in 8,192 times.
_FEWEST_FITTING = 4
# The share of the error that may be left once the rounding has been imitated.
_LEFT_OVER = 1 / 8
_TF32_DROPS = 0x1FFF
_UNIT_ROUNDOFF = {"tf32": 2.0**-11, "f16": 2.0**-11, "bf16": 2.0**-8}
# As relative L2, in units of roundoff. A product whose factors and result are all truncated is off by about 2.2.
_USUAL_UNITS = 3
# How many times the error of the format's imitation is still put down to it, where that rounds and where it truncates.
_ROUNDED_MARGIN, _TRUNCATED_MARGIN = 4, 2
# Fewer errors than this may cancel by chance in an imitation.
_FEWEST_AVERAGED = 16


def shows_format(members: list[Step], expected: list[Estimate], name: str) -> bool:
    """Whether the region's outputs are numbers of this format, or are what its inputs give when rounded to it."""
    pairs = {position: seen for position, seen in members[-1].observed.items() if is_float(seen)}
    if not pairs:
        return False
    if name in _HALVES and all(_is_stored_as(name, seen, expected[at].held) for at, seen in pairs.items()):
        return True
    whole = _distance(pairs, [each.held for each in expected])
    return any(_distance(pairs, values) < _LEFT_OVER * whole for values in _imitations(members, name))


def beyond_format(members: list[Step], expected: list[Estimate], own: OwnError, name: str) -> str | None:
    """Why an error that is within the allowance of its format is not put down to that format.

    The allowance of a product or a fused region admits that all its roundings fall the same way, which over a whole
    tensor they never do. In a coarse format that leaves room for a fault of several percent.
    """
    error = own.difference.relative_l2
    if error <= _USUAL_UNITS * _UNIT_ROUNDOFF[name] or own.difference.elements < _FEWEST_AVERAGED or own.note:
        return None
    pairs = {position: seen for position, seen in members[-1].observed.items() if is_float(seen)}
    exact = [each.held for each in expected]

    def imitated_error(rounding: Rounding) -> float:
        values = _imitated(members, rounding, "factors" if name == "tf32" else "all")
        return _distance({position: values[position] for position in pairs}, exact)

    rounded, truncated = map(imitated_error, _roundings(name))
    if _distance(pairs, exact) <= max(_ROUNDED_MARGIN * rounded, _TRUNCATED_MARGIN * truncated):
        return None
    return f"it is {error:.1e} (relative) from the float64 result, far more than rounding to {FORMATS[name]} gives"


def _distance(tensors: Mapping[int, torch.Tensor], values: list[Any]) -> float:
    gaps = ((tensor.double() - values[at]).nan_to_num_(0, 0, 0) for at, tensor in tensors.items())
    return sum(float(torch.linalg.vector_norm(gap)) for gap in gaps)


def with_formats_shown(findings: Iterable[Finding], is_apart: Callable[[Finding], bool]) -> list[Finding]:
    """A format that has left its mark on one region accounts for errors of its size in the others.

    That does not hold for a region that `is_apart`, such as a user's kernel, which has arithmetic of its own.
    """
    findings, order = list(findings), list(FORMATS)
    marked = (each.own for each in findings if isinstance(each, Right) and not is_apart(each))
    coarsest = max((order.index(own.format) for own in marked if own and own.format and own.undeclared), default=0)

    def revised(finding: Finding) -> Finding:
        fitting = finding.fitting if isinstance(finding, Wrong) and not is_apart(finding) else None
        if fitting is None or order.index(fitting.format or "") > coarsest:
            return finding
        return Right(finding.region, fitting)

    return list(map(revised, findings))


def _is_stored_as(name: str, seen: torch.Tensor, expected: torch.Tensor) -> bool:
    def fits(values: torch.Tensor, half: str) -> torch.Tensor:
        return (_through(_HALVES[half], values) == values) | values.isnan()

    if not fits(seen, name).all() or (name == "f16" and fits(seen, "bf16").all()):
        return False
    return len(seen[~fits(expected, name)].unique()) >= _FEWEST_FITTING


def _through(half: torch.dtype, values: torch.Tensor) -> torch.Tensor:
    return values.to(half).to(values.dtype)


def _as_tf32(offset: int, values: torch.Tensor) -> torch.Tensor:
    return ((values.contiguous().view(torch.int32) + offset) & ~_TF32_DROPS).view(torch.float32)


def _truncated(half: torch.dtype, values: torch.Tensor) -> torch.Tensor:
    nearest = values.to(half)
    return (nearest.view(torch.int16) - (nearest.abs() > values.abs()).short()).view(half).to(values.dtype)


def _roundings(name: str) -> list[Rounding]:
    """To the nearest number of the format, and towards zero, as tensor cores and so Triton's `tl.dot` do."""
    if name in _HALVES:
        return [functools.partial(each, _HALVES[name]) for each in (_through, _truncated)]
    return [functools.partial(_as_tf32, offset) for offset in (_TF32_DROPS // 2 + 1, 0)]


def _imitations(members: list[Step], name: str) -> Iterator[list[Any]]:
    nearest, truncating = _roundings(name)
    yield _imitated(members, nearest, "factors")
    yield _imitated(members, nearest, "inputs") if name in _HALVES else _imitated(members, truncating, "factors")


def _imitated(members: list[Step], rounding: Rounding, where: Literal["factors", "inputs", "all"]) -> list[Any]:
    """The region's outputs with the factors of its products rounded, what it reads from outside, or every tensor."""

    def rounded(value: Any) -> Any:
        return rounding(value) if getattr(value, "dtype", None) == torch.float32 else value

    made: dict[Step, list[Any]] = {}
    for step in members:
        op, inputs = op_of(step.node), list[Estimate | None]()
        for position, slot in enumerate(step.inputs):
            if slot is None:
                inputs.append(None)
                continue
            value = slot.known(step.device) if slot.source is None else made[slot.source][slot.position]
            if where == "factors":
                rounds = op.has(Trait.PRODUCT) and position < 2
            else:
                rounds = position not in op.host and (where == "all" or slot.source is None or slot.constant)
            inputs.append(Estimate.exactly(rounded(value) if rounds else value, step.device))
        made[step] = [each.held for each in oracle.estimate(step.node, inputs)]
    return [rounded(value) if where == "all" else value for value in made[members[-1]]]
