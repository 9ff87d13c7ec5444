"""What the samplers share. A coordinate that is a few roundings off moves a result by that times the local slope.

For flips, each side's coordinates are computed again from its inputs, in ONNX Runtime's order. Where the inputs are the
same and only a provider's own rounding of a coordinate differed, the outputs show the flip, and both values are alike.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir
import torch
from torch import Tensor

from onnxval.numerics.margins import Array, Site, counted, element_at, is_number, listed, widen
from onnxval.ops.core.call import Call
from onnxval.ops.core.decision import Observed
from onnxval.ops.core.estimates import UNIT, half_unit
from onnxval.report import Flip, FlipKind

# A coordinate's allowance, as a share of the largest number on the way to it: FMA, reciprocals, another order.
COORDINATE = 5 * UNIT
# The polynomials of cubic weights cancel, so their error does not shrink with the weight.
CUBIC_WEIGHT_UNITS = 24
# How far, as a share of an axis's length, another order of float32 operations can move a coordinate.
_COORDINATE_ROUNDING = 4 * float(np.finfo(np.float32).eps)


def cubic_weight(distance: Tensor, a: float) -> Tensor:
    u = distance.abs()
    return torch.where(
        u <= 1, ((a + 2) * u - (a + 3)) * u * u + 1, (((a * u - 5 * a) * u + 8 * a) * u - 4 * a) * (u < 2)
    )


def blend_unit(call: Call) -> float:
    """Weights are float32 whatever the data, and CUDA rounds them to a half type."""
    return UNIT + half_unit(call.dtype) / 3


def reduced_unit(call: Call) -> float:
    """ONNX Runtime's CUDA RoiAlign takes even its coordinates and sums in float16, which counts as low precision."""
    return half_unit(call.dtype) if call.arithmetic.low_precision else 0.0


def slope(x: Tensor, axis: int) -> Tensor:
    """The larger of each element's differences from its two neighbours."""
    steps = x.diff(dim=axis).abs_()
    edge = torch.zeros_like(x.narrow(axis, 0, 1))
    return torch.maximum(torch.cat([edge, steps], axis), torch.cat([steps, edge], axis))


def nearby_maximum(x: Tensor, axes: Iterable[int]) -> Tensor:
    """The largest of each element and its neighbours. Listing an axis twice reaches twice as far."""
    for axis in axes:
        length, source, x = x.shape[axis], x, x.clone()
        for start in (0, 1):
            part = x.narrow(axis, start, length - 1)
            torch.maximum(part, source.narrow(axis, 1 - start, length - 1), out=part)
    return x


@dataclass(frozen=True)
class Crossings:
    """Coordinates on both sides, the step that each is nearest to, and which of them flipped."""

    kind: FlipKind
    subject: str
    noun: str
    values: tuple[Array, Array]
    steps: Array
    flipped: Array

    def flips(self, site: Site) -> Iterator[Flip]:
        positions = np.flatnonzero(self.flipped)
        for position in positions[listed(site.are_close(*(side.flat[positions] for side in self.values)))]:
            at = element_at(position, self.flipped.shape)
            values = self.values[0][at], self.values[1][at]
            flip = site.crossing(self.kind, at, self.subject.format(*at), values, self.steps[at], noun=self.noun)
            if values[0] == values[1]:
                flip.description += ", where the order of float32 operations decides"
            yield flip


def sampler_flips(
    crossings: Callable[[ir.Node, Observed, Observed], Iterable[Crossings]],
    node: ir.Node,
    reference: Observed,
    candidate: Observed,
) -> list[Flip]:
    """Samplers have no near-flips: some sample of an image always lies beside a step."""
    first, second = reference.outputs[0], candidate.outputs[0]
    if not is_number(first) or first.shape != second.shape or np.array_equal(first, second):
        return []
    found = list(crossings(node, reference, candidate))
    # Coordinates are float32, unless they come from something coarser.
    sources = [value for value in reference.inputs[1:] if value is not None and value.size]
    site = Site.of(node, np.empty(0, np.float32), *sources, rounds=True)
    flips = [flip for group in found for flip in group.flips(site)]
    return counted(flips, sum(int(group.flipped.sum()) for group in found))


def straddles(values: tuple[Array, Array], steps: Array, length: int) -> Array:
    slack = _COORDINATE_ROUNDING * length
    return np.asarray((np.minimum(*values) - slack <= steps) & (steps <= np.maximum(*values) + slack))


def beyond_input_noise(reference: Observed, candidate: Observed) -> Array:
    """Where a copied pixel differs by more than any input pixel does, so that it must be another pixel."""
    noise = np.fmax.reduce(np.abs(widen(reference.inputs[0]) - widen(candidate.inputs[0])), axis=None, initial=0)
    doubt = reference.doubt + candidate.doubt
    return np.asarray(np.abs(widen(reference.outputs[0]) - widen(candidate.outputs[0])) > noise + doubt)
