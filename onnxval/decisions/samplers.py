"""Flips of the discrete steps inside Resize, GridSample and RoiAlign.

Each side's coordinates are computed again from its inputs, in ONNX Runtime's order. Where the inputs are the same
and only a provider's own rounding of a coordinate differed, the outputs show the flip, and both values are alike.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import onnx_ir as ir

from onnxval.decisions.margins import MAX_FLIPS, Array, Side, Site, counted, element_at, is_number, widen
from onnxval.report import Flip, FlipKind

if TYPE_CHECKING:
    from onnxval.interpreter.ops.resize import Axis

SAMPLERS = frozenset({"Resize", "Upsample", "GridSample", "RoiAlign"})

_CROP = "tf_crop_and_resize"
# How far, as a share of an axis's length, another order of float32 operations can move a coordinate.
_COORDINATE_ROUNDING = 4 * float(np.finfo(np.float32).eps)


@dataclass(frozen=True)
class _Steps:
    """Coordinates on both sides, the step that each is nearest to, and which of them flipped."""

    kind: FlipKind
    subject: str
    noun: str
    values: tuple[Array, Array]
    steps: Array
    flipped: Array

    def flips(self, site: Site) -> Iterator[Flip]:
        for position in np.flatnonzero(self.flipped)[:MAX_FLIPS]:
            at = element_at(position, self.flipped.shape)
            values = self.values[0][at], self.values[1][at]
            flip = site.crossing(self.kind, at, self.subject.format(*at), values, self.steps[at], noun=self.noun)
            if values[0] == values[1]:
                flip.description += ", where the order of float32 operations decides"
            yield flip


def has_discrete_step(node: ir.Node) -> bool:
    if node.op_type == "RoiAlign":
        return True
    nearest = node.attributes.get_string("mode", "linear" if node.op_type == "GridSample" else "nearest") == "nearest"
    return nearest or _coordinate_mode(node) == _CROP


def find_flips(node: ir.Node, reference: Side, candidate: Side) -> list[Flip]:
    first, second = reference.outputs[0], candidate.outputs[0]
    if not is_number(first) or first.shape != second.shape or np.array_equal(first, second):
        return []
    find = {"GridSample": _grid_steps, "RoiAlign": _roi_steps}.get(node.op_type, _resize_steps)
    found = list(find(node, reference, candidate))
    site = Site(node.name or "", node.op_type, np.dtype(np.float32))
    flips = [flip for steps in found for flip in steps.flips(site)]
    return counted(flips, sum(int(steps.flipped.sum()) for steps in found))


def find_near_flips(node: ir.Node, reference: Side, candidate: Side) -> list[Flip]:
    """Some sample of an image always lies beside a step, so none is worth a warning."""
    return []


def _coordinate_mode(node: ir.Node) -> str:
    default = "asymmetric" if _is_legacy(node) else "half_pixel"
    return node.attributes.get_string("coordinate_transformation_mode", default)


def _is_legacy(node: ir.Node) -> bool:
    return node.op_type == "Upsample" or (node.op_type == "Resize" and (node.version or 11) < 11)


def _axes(node: ir.Node, side: Side) -> list[Axis]:
    from onnxval.interpreter.ops.resize import resolve_axes

    given = [None if value is None else widen(value).tolist() for value in map(side.input, (1, 2, 3))]
    if _is_legacy(node):
        given = [None, given[0] or list(node.attributes.get_floats("scales", ())), None]
    policy = node.attributes.get_string("keep_aspect_ratio_policy", "stretch")
    roi, scales, sizes = given
    sizes = sizes and [int(size) for size in sizes]
    axes = node.attributes.get_ints("axes", None)
    return resolve_axes(side.inputs[0].shape, roi, scales, sizes, axes=axes, keep_aspect_ratio_policy=policy)


def _resize_steps(node: ir.Node, reference: Side, candidate: Side) -> Iterator[_Steps]:
    from onnxval.interpreter.ops.resize import source_coordinates

    mode = _coordinate_mode(node)
    sides = _axes(node, reference), _axes(node, candidate)
    coordinates = {
        dim: (source_coordinates(first, mode).numpy(), source_coordinates(second, mode).numpy())
        for dim, (first, second) in enumerate(zip(*sides, strict=True))
        if first.scale != 1 or second.scale != 1
    }
    lengths = reference.inputs[0].shape
    if mode == _CROP:
        fill = node.attributes.get_float("extrapolation_value", 0.0)
        filled = [_is_fill(side.outputs[0], fill) for side in (reference, candidate)]
        for dim, values in coordinates.items():
            last = lengths[dim] - 1
            bounds = np.where(values[0] < last / 2, 0, last)
            lines = [marks.all(axis=_other_axes(marks, dim)) for marks in filled]
            flipped = (lines[0] != lines[1]) & _straddles(values, bounds, lengths[dim])
            subject = f"index {{}} of axis {dim} is filled with {fill:g} on one side: it samples at"
            yield _Steps("bounds", subject, "bound", values, bounds, flipped)
    if node.attributes.get_string("mode", "nearest") == "nearest":
        halves = not _is_legacy(node) and node.attributes.get_string("nearest_mode", "round").startswith("round")
        yield from _nearest_steps(coordinates, halves, reference, candidate)


def _nearest_steps(
    coordinates: dict[int, tuple[Array, Array]], halves: bool, reference: Side, candidate: Side
) -> Iterator[_Steps]:
    lengths = reference.inputs[0].shape
    steps = {dim: np.floor(values[0]) + 0.5 if halves else np.rint(values[0]) for dim, values in coordinates.items()}
    suspects = {dim: _straddles(values, steps[dim], lengths[dim]) for dim, values in coordinates.items()}
    if not any(marks.any() for marks in suspects.values()):
        return
    other_pixel = _beyond_input_noise(reference, candidate)
    if not other_pixel.any():
        return
    for dim, values in coordinates.items():
        # A flipped column also changes an element of every row, so rows are judged on the columns beyond suspicion.
        evidence = other_pixel
        for other, marks in suspects.items():
            if other != dim and not marks.all():
                evidence = evidence.compress(~marks, axis=other)
        flipped = suspects[dim] & evidence.any(axis=_other_axes(evidence, dim))
        subject = f"index {{}} of axis {dim} takes another pixel: it samples at"
        yield _Steps("round", subject, "step at", values, steps[dim], flipped)


def _grid_steps(node: ir.Node, reference: Side, candidate: Side) -> Iterator[_Steps]:
    import torch

    from onnxval.interpreter.ops.grid_sample import source_coordinates

    aligned = node.attributes.get_int("align_corners", 0)
    other_pixel = _beyond_input_noise(reference, candidate).any(axis=1)
    point = ", ".join(["{}"] * other_pixel.ndim)
    for component, length in enumerate(reversed(reference.inputs[0].shape[2:])):
        first, second = (
            source_coordinates(torch.tensor(widen(side.inputs[1][..., component])), length, aligned).numpy()
            for side in (reference, candidate)
        )
        steps = np.floor(first) + 0.5
        flipped = other_pixel & _straddles((first, second), steps, length)
        subject = f"point [{point}] takes another pixel: its coordinate {component} is"
        yield _Steps("round", subject, "step at", (first, second), steps, flipped)


def _roi_steps(node: ir.Node, reference: Side, candidate: Side) -> Iterator[_Steps]:
    import torch

    from onnxval.interpreter.ops.roi_align import default_coordinate_mode, is_outside, roi_bins

    attributes: dict[str, Any] = {name: a.value for name, a in node.attributes.items() if name != "mode"}
    attributes.setdefault("coordinate_transformation_mode", default_coordinate_mode(node.version or 16))
    rois = widen(reference.inputs[1]), widen(candidate.inputs[1])
    sides = [roi_bins(torch.tensor(side), **attributes) for side in rois]
    # ROIs that lie apart are other ROIs, put in this row by an earlier flip.
    same_roi = np.abs(rois[0] - rois[1]).max(axis=1) * attributes.get("spatial_scale", 1.0) < 1
    for direction, length, first, second in zip(("down", "across"), reference.inputs[0].shape[2:], *sides, strict=True):
        grids = first.grid.numpy(), second.grid.numpy()
        sizes = first.size.numpy(), second.size.numpy()
        subject = f"ROI {{}} takes another number of samples {direction}: its bin size is"
        yield _Steps("round", subject, "step at", sizes, np.minimum(*grids), same_roi & (grids[0] != grids[1]))

        ends = first.start + first.size * first.count
        reaches_out = ((torch.minimum(first.start, ends) < 0) | (torch.maximum(first.start, ends) > length - 1)).numpy()
        crossing = np.zeros((2, len(same_roi)), np.float32)
        usable = same_roi & reaches_out & (grids[0] == grids[1]) & (grids[0] > 0) & (grids[0] <= 4 * length)
        for roi in np.flatnonzero(usable).tolist():
            positions = first.positions([roi]).flatten(), second.positions([roi]).flatten()
            for at in (is_outside(positions[0], length) != is_outside(positions[1], length)).nonzero()[:1]:
                crossing[:, roi] = positions[0][at].item(), positions[1][at].item()
        bounds = np.where(crossing[0] < 0, -1, length)
        subject = f"a sample of ROI {{}} leaves the image on one side: {direction}, it lies at"
        yield _Steps("bounds", subject, "bound", (crossing[0], crossing[1]), bounds, crossing[0] != crossing[1])


def _straddles(values: tuple[Array, Array], steps: Array, length: int) -> Array:
    slack = _COORDINATE_ROUNDING * length
    return np.asarray((np.minimum(*values) - slack <= steps) & (steps <= np.maximum(*values) + slack))


def _beyond_input_noise(reference: Side, candidate: Side) -> Array:
    """Where a copied pixel differs by more than any input pixel does, so that it must be another pixel."""
    noise = np.fmax.reduce(np.abs(widen(reference.inputs[0]) - widen(candidate.inputs[0])), axis=None, initial=0)
    doubt = reference.doubt + candidate.doubt
    return np.asarray(np.abs(widen(reference.outputs[0]) - widen(candidate.outputs[0])) > noise + doubt)


def _is_fill(output: Array, fill: float) -> Array:
    return np.asarray(np.isnan(widen(output)) if np.isnan(fill) else output == np.array(fill).astype(output.dtype))


def _other_axes(array: Array, dim: int) -> tuple[int, ...]:
    return tuple(axis for axis in range(array.ndim) if axis != dim)
