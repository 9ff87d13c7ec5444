"""What a conversion does to each of the float32 model's tensors on one sample, before any error has reached them."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import onnx_ir as ir
import torch

from onnxval.audit.steps import retapping
from onnxval.experiments.edits import using
from onnxval.numerics.convert import stored_array, to_torch
from onnxval.numerics.damage import Damage, Grid, in_float16, on_grid
from onnxval.numerics.difference import is_float
from onnxval.ops import Trait, evaluate, op_of
from onnxval.pairing.conversion import Conversion, Part, grid_parameters
from onnxval.pairing.integer_weights import SCALE_ERROR, SUFFIX, grid_of
from onnxval.runtimes import Run


def damages_by_part(conversion: Conversion, reference: Run, budget: int) -> dict[str, list[Damage]]:
    """For each part, that of its outputs, its inputs and its weights, the worst first."""
    rounded = {
        value.name or "": value
        for value in conversion.versions
        if conversion.is_half(value) or conversion.is_quantized(value)
    }
    # The optimizers would swallow some of the tensors.
    plain = reference.runtime.unoptimized()
    run = reference if plain is None else reference.edited(using(plain))

    def measured() -> dict[str, Damage | None]:
        fed = ((name, array) for name, array in run.inputs.items() if name in rounded)
        tensors = (*fed,), run.session.tap_only(run.inputs, budget, rounded).tensors
        return {name: _of_tensor(conversion, rounded[name], to_torch(x)) for each in tensors for name, x in each}

    found = retapping(measured)
    return {
        name: sorted(
            filter(
                None,
                [
                    *(found.get(v.name or "") for v in (*part.outputs, *part.inputs)),
                    *_of_weights(part),
                    *_of_integer_weights(part),
                ],
            ),
            key=lambda damage: -min(damage.size, 1.0),
        )
        for name, part in conversion.parts.items()
    }


def _of_tensor(conversion: Conversion, value: ir.Value, exact: Any) -> Damage | None:
    if not is_float(exact) or not exact.numel():
        return None
    if not conversion.is_quantized(value):
        return in_float16(value.name or "", exact)
    for version in conversion.versions[value]:
        maker = version.producer()
        if maker is not None and op_of(maker).has(Trait.QUANTIZES) and len(maker.inputs) == 1:
            return on_grid(value.name or "", exact, Grid.spanning(exact))
        if conversion.is_integer(version, value) and (grid := _stored_grid(grid_parameters(version))):
            return on_grid(value.name or "", exact, grid)
    return None


def _stored(value: ir.Value | None) -> Any:
    tensor = None if value is None else ir.convenience.get_const_tensor(value)
    return None if tensor is None else to_torch(stored_array(tensor))


def _stored_grid(parameters: list[ir.Value | None] | None) -> Grid | None:
    """Of several scales, the coarsest."""
    scale, zero, *_ = *map(_stored, parameters or ()), None, None
    zero = torch.zeros((), dtype=torch.uint8) if zero is None else zero
    if not isinstance(scale, torch.Tensor) or not isinstance(zero, torch.Tensor) or zero.is_floating_point():
        return None
    step, offset, limits = float(scale.max()), float(zero.flatten()[0]), torch.iinfo(zero.dtype)
    return Grid(step, (limits.min - offset) * step, (limits.max - offset) * step)


def _of_weights(part: Part) -> Iterator[Damage]:
    """Those that the twin stores in the same place, as float16 or behind a dequantizer."""
    for node in (node for node in part.stand_ins if node.op_type == part.main.op_type):
        for ours, theirs in zip(node.inputs, part.main.inputs, strict=False):
            if ours is None or theirs is None or not is_float(exact := _stored(theirs)) or not exact.numel():
                continue
            maker, stored = ours.producer(), _stored(ours)
            if is_float(stored) and stored.dtype == torch.float16 and stored.shape == exact.shape:
                yield in_float16(theirs.name or "", exact, stored)
            elif maker is not None and op_of(maker).has(Trait.DEQUANTIZES):
                inputs, grid = list(map(_stored, maker.inputs)), _stored_grid(list(maker.inputs[1:]))
                if grid and inputs[0] is not None and _is_rounded(exact, stored := evaluate(maker, inputs)[0], grid):
                    yield on_grid(theirs.name or "", exact, grid, stored.to(exact.dtype))


def _is_rounded(exact: torch.Tensor, stored: torch.Tensor, grid: Grid) -> bool:
    """It is not where a simplifier has folded another node into the weight."""
    allowed = grid.step + SCALE_ERROR * exact.abs()
    return stored.shape == exact.shape and bool(((stored - exact.clamp(grid.low, grid.high)).abs() <= allowed).all())


def _of_integer_weights(part: Part) -> Iterator[Damage]:
    """Those that integer operators read, by the names that ORT's quantizer gives. It may have transposed them."""
    read = {value.name: value for node in part.stand_ins for value in node.inputs if value is not None}
    for weight in part.inputs:
        levels = read.get(f"{weight.name}{SUFFIX}")
        if levels is None or not is_float(exact := _stored(weight)) or not exact.numel():
            continue
        scale, zero = grid_of(levels)
        if (grid := _stored_grid([scale, zero])) and _stored(scale).numel() == 1:
            yield on_grid(weight.name or "", exact, grid)
