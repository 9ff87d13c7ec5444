"""Casts and roundings to whole numbers, and the flips of every operator that rounds."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import onnx_ir as ir
import torch

from onnxval.numerics import margins
from onnxval.numerics.convert import Device, numpy_type, to_torch
from onnxval.numerics.difference import as_numbers, is_float, is_real
from onnxval.numerics.margins import Array, Site, counted, element_at, listed, smallest, widen
from onnxval.ops.core.allowances import decided, step_function, stepped
from onnxval.ops.core.call import Call
from onnxval.ops.core.decision import Decision, Observed
from onnxval.ops.core.element_types import FLOAT8_TYPES, as_given, plain_numbers, to_float8, torch_type
from onnxval.ops.core.estimates import FLOAT_TYPES, HALF_TYPES, UNIT, Estimate, half_unit
from onnxval.ops.core.formulas import unary_formula
from onnxval.ops.core.readings import open_where
from onnxval.ops.core.record import Op, Trait
from onnxval.ops.elementwise import of_one_input
from onnxval.report import Flip

# A large tensor always has some element beside a step; sizes, counts and pyramid levels are small ones.
_NEAR_FLIP_ELEMENTS = 1024


def cast(x: Any, *, to: int, saturate: int = 1, round_mode: str = "up", opset: int = 24, device: Device = "cpu") -> Any:
    if ir.DataType(to).numpy() == numpy_type(x):
        return x
    dtype, numbers = torch_type(to), plain_numbers(x, device)
    if dtype in FLOAT8_TYPES:
        numbers = numbers if numbers.is_floating_point() else numbers.float()
        if opset < 24 and dtype in (torch.float8_e4m3fnuz, torch.float8_e5m2fnuz):
            numbers = numbers.masked_fill(numbers.isinf(), math.nan)
        return to_float8(numbers, dtype, saturate)
    if numbers.is_floating_point() and dtype in (torch.uint8, torch.uint16, torch.uint32):
        numbers = numbers.long()  # undefined below zero: wrap on every device, as x86 does
    return numbers.to(dtype)


def cast_like(
    x: Any, like: Any, *, saturate: int = 1, round_mode: str = "up", opset: int = 24, device: Device = "cpu"
) -> Any:
    return cast(x, to=ir.DataType.from_numpy(numpy_type(like)), saturate=saturate, opset=opset, device=device)


def _target_type(call: Call) -> ir.DataType | None:
    return call[1].dtype if call.node.op_type == "CastLike" else ir.DataType(call.attributes["to"])


def _cast_allowance(call: Call) -> Estimate:
    x, to = call[0], _target_type(call)
    if not is_real(x.held) or to == ir.DataType.STRING:
        return Estimate.exactly(call.run(call.helds)[0], call.device)
    numbers = as_numbers(x.held)
    if to in FLOAT_TYPES:
        return _cast_to_float(call, x, numbers.to(call.device), to)
    if to == ir.DataType.BOOL:
        return decided(call, numbers != 0, None if x.is_exact else ~(numbers.abs() > x.bound()) & (x.bound() != 0))
    if not is_float(x.held):
        return call.unrounded(call.run(call.helds)[0], x.spread, ties=x.ties)

    def convert(moved: torch.Tensor) -> Any:
        # A value outside the integer type has no defined result: the oracle takes the CPU's.
        return to_torch(call.run([moved.cpu(), *call.helds[1:]])[0], call.device)

    result = stepped(call, convert, x.held, x.allowance)
    if to is not None and to.is_integer():
        # This far outside the type, the CPU's own instructions disagree.
        open_where(result, (x.held >= max(to.max + 1.0, 2.0**31)) | (x.held < min(float(to.min), -(2.0**31))))
    return result


def _cast_to_float(call: Call, x: Estimate, numbers: torch.Tensor, to: ir.DataType | None) -> Estimate:
    """A provider may also skip a Cast that narrows, and go on with the wider value."""
    result = call.unrounded(numbers, x.spread, to, relative=x.relative, floor=x.floor, ties=x.ties)
    if x.dtype in HALF_TYPES and to not in HALF_TYPES and not x.is_exact:
        result.other_reading = "it rounds to half precision on the way, which a provider may skip"
    if to == x.dtype or to == ir.DataType.DOUBLE:
        return result
    if to in HALF_TYPES and x.is_exact:
        return Estimate.exactly(result.held, call.device, to)
    if to in HALF_TYPES:
        limits = torch.finfo(HALF_TYPES[to])
        result.relative, result.floor = x.relative + half_unit(to), x.floor + limits.tiny * limits.eps
    elif numbers.dtype == torch.float64 and not (x.is_exact and torch.equal(result.held.double(), numbers)):
        result.relative += 2 * UNIT
    return result


def _outside_integer_type(call: Call) -> str | None:
    x, to = call[0].held, _target_type(call)
    if to is None or not to.is_integer() or not is_float(x):
        return None
    whole = x.double().trunc()
    inside = (whole >= float(to.min)) & (whole < float(to.max + 1))
    return None if inside.all() else f"a cast of {float(x[~inside][0]):g} to {to.name.lower()}"


@dataclass(frozen=True)
class Rounding:
    """How an operator rounds its first input, from which its flips follow."""

    # For values before rounding, the steps nearest to them, given the type of the result.
    nearest_step: Callable[[Array, np.dtype[Any]], Array]
    # What an element is divided by first.
    scale: Callable[[ir.Node, Observed], Array] | None = None
    # Whether a result of a float type was rounded to a step too.
    gives_floats: bool = True

    def flips(self, node: ir.Node, reference: Observed, candidate: Observed) -> list[Flip]:
        if not self._rounds(reference) or not self._rounds(candidate):
            return []
        results = widen(reference.outputs[0]), widen(candidate.outputs[0])
        # NaN and infinity were not rounded: they came in that way.
        finite = np.isfinite(widen(reference.inputs[0])) & np.isfinite(widen(candidate.inputs[0]))
        changed = np.flatnonzero((results[0] != results[1]) & finite)
        first, second = (self._unrounded(node, side, changed) for side in (reference, candidate))
        if self.scale and margins.is_float(reference.outputs[0]):
            steps = (results[0].flat[changed].astype(np.float64) + results[1].flat[changed]) / 2
        else:
            steps = self.nearest_step((first + second) / 2, reference.outputs[0].dtype)
        site, flips = self._site(node, reference, candidate), []
        for at in listed(site.are_close(first, second, steps)):
            flip = self._flip(site, changed[at], (first[at], second[at]), steps[at])
            flip.description += f", giving {results[0].flat[changed[at]]:g} and {results[1].flat[changed[at]]:g}"
            flips.append(flip)
        return counted(flips, len(changed))

    def near_flips(self, node: ir.Node, reference: Observed, candidate: Observed) -> list[Flip]:
        if not self._rounds(reference) or reference.inputs[0].size > _NEAR_FLIP_ELEMENTS:
            return []
        first, second = (widen(side.inputs[0]).ravel() for side in (reference, candidate))
        steps = self.nearest_step(first, reference.outputs[0].dtype)
        distances = np.minimum(np.abs(first - steps), np.abs(second - steps))
        agreed = np.ravel(widen(reference.outputs[0]) == widen(candidate.outputs[0]))
        site = self._site(node, reference, candidate)
        near = np.flatnonzero(agreed & (distances < np.abs(first - second)) & site.are_near(first, second, steps))
        nearest = near[smallest(distances[near], 1)]
        return counted([self._flip(site, at, (first[at], second[at]), steps[at], True) for at in nearest], len(near))

    def _site(self, node: ir.Node, reference: Observed, candidate: Observed) -> Site:
        """A cast to bool tests against zero, and float8's steps grow with the value: neither has steps of 1."""
        result = reference.outputs[0]
        rounds = result.dtype != np.bool_ and not (self.scale and margins.is_float(result))
        return Site.of(node, reference.inputs[0], candidate.inputs[0], rounds=rounds)

    def _rounds(self, side: Observed) -> bool:
        result = side.outputs[0].dtype
        return margins.is_float(side.inputs[0]) and (self.gives_floats or result == np.bool_ or "int" in result.name)

    def _unrounded(self, node: ir.Node, side: Observed, positions: Array) -> Array:
        values = side.inputs[0].flat[positions]
        if self.scale:
            scales = np.broadcast_to(self.scale(node, side), side.inputs[0].shape).flat[positions]
            values = values.astype(np.float32) / scales.astype(np.float32)
        return values.astype(np.float64)

    def _flip(self, site: Site, position: int, values: tuple[float, float], step: float, near: bool = False) -> Flip:
        element = element_at(position, site.tensor.shape)
        subject = f"element {list(element)}{' over its scale' if self.scale else ''} is"
        return site.crossing("round", element, subject, values, step, noun="step at", near=near)


def nearest_half(values: Array, result: np.dtype[Any]) -> Array:
    return np.floor(values) + 0.5


def _nearest_whole(values: Array, result: np.dtype[Any]) -> Array:
    return np.rint(values)


def _nearest_cast_step(values: Array, result: np.dtype[Any]) -> Array:
    """A boolean's only step is at zero, where truncation has none."""
    return np.zeros_like(values) if result == np.bool_ else np.copysign(np.maximum(np.rint(np.abs(values)), 1), values)


def _casts_to_whole(node: ir.Node) -> bool:
    source = node.inputs[0].dtype if node.inputs[0] is not None else None
    target = ir.DataType(node.attributes.get_int("to", 0)) if node.op_type == "Cast" else node.outputs[0].dtype
    return (source is None or source.is_floating_point()) and not (target and target.is_floating_point())


def _to_whole(op_type: str, rounding: Rounding) -> Op:
    name, decision = op_type.lower(), Decision(rounding.flips, rounding.near_flips)
    return Op(
        op_type,
        of_one_input(getattr(torch, name)),
        allowance=step_function,
        decision=decision,
        triton=unary_formula(name),
    )


_TRUNCATION = Rounding(_nearest_cast_step, gives_floats=False)
_cast = partial(
    Op,
    types=as_given,
    allowance=_cast_allowance,
    undefined=_outside_integer_type,
    decision=Decision(_TRUNCATION.flips, _TRUNCATION.near_flips, applies=_casts_to_whole),
)

OPS = [
    _to_whole("Floor", Rounding(_nearest_whole)),
    _to_whole("Ceil", Rounding(_nearest_whole)),
    _to_whole("Round", Rounding(nearest_half)),
    _cast("Cast", cast, since=6, traits=Trait.CASTS | Trait.CONVERTS),
    _cast("CastLike", cast_like, since=15, traits=Trait.CASTS),
]
