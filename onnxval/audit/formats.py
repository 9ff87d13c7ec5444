"""Recognising TF32, float16 or bfloat16 in the errors of a side that does not say which it uses.

An error of the right size proves little, since a small fault has it too. So the format must have left its mark.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeAlias

import torch

from onnxval.arithmetic import FORMATS
from onnxval.audit.findings import Finding, Right, Wrong
from onnxval.audit.steps import Step
from onnxval.numerics.difference import is_float
from onnxval.ops import Trait, op_of, oracle
from onnxval.ops.oracle import Estimate

Rounding: TypeAlias = Callable[[torch.Tensor], torch.Tensor]
_HALVES = {"f16": torch.float16, "bf16": torch.bfloat16}
# A float32 number fits a half type by chance once in 8,192 times.
_FEWEST_FITTING = 4
# The share of the error that may be left once the rounding has been imitated.
_LEFT_OVER = 1 / 8
_TF32_DROPS = 0x1FFF


def shows_format(members: list[Step], expected: list[Estimate], name: str) -> bool:
    """Whether the region's outputs are numbers of this format, or are what its inputs give when rounded to it."""
    pairs = {position: seen for position, seen in members[-1].observed.items() if is_float(seen)}
    if not pairs:
        return False
    if name in _HALVES and all(_is_stored_as(name, seen, expected[at].held) for at, seen in pairs.items()):
        return True

    def error(values: list[Any]) -> float:
        gaps = ((seen.double() - values[at]).nan_to_num_(0, 0, 0) for at, seen in pairs.items())
        return sum(float(torch.linalg.vector_norm(gap)) for gap in gaps)

    whole = error([each.held for each in expected])
    return any(error(values) < _LEFT_OVER * whole for values in _imitations(members, name))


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


def _imitations(members: list[Step], name: str) -> Iterator[list[Any]]:
    if name in _HALVES:
        rounding = functools.partial(_through, _HALVES[name])
        yield from (_imitated(members, rounding, only_factors) for only_factors in (False, True))
    else:
        # Libraries round the factors first; tensor cores, and so Triton's `tl.dot`, just drop their last bits.
        yield from (_imitated(members, functools.partial(_as_tf32, half), True) for half in (_TF32_DROPS // 2 + 1, 0))


def _imitated(members: list[Step], rounding: Rounding, only_factors: bool) -> list[Any]:
    """The region's outputs with the factors of its products rounded, or else all that it reads from outside."""
    made: dict[Step, list[Any]] = {}
    for step in members:
        op, inputs = op_of(step.node), list[Estimate | None]()
        for position, slot in enumerate(step.inputs):
            if slot is None:
                inputs.append(None)
                continue
            value = slot.known(step.device) if slot.source is None else made[slot.source][slot.position]
            is_outside = (slot.source is None or slot.constant) and position not in op.host
            rounds = op.has(Trait.PRODUCT) and position < 2 if only_factors else is_outside
            is_single = getattr(value, "dtype", None) == torch.float32
            inputs.append(Estimate.exactly(rounding(value) if rounds and is_single else value, step.device))
        made[step] = [each.held for each in oracle.estimate(step.node, inputs)]
    return made[members[-1]]
