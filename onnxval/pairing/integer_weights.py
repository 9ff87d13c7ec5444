"""A quantized twin's weights, found by the names that ORT's quantizer gives them, whatever it made of their nodes."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
import onnx_ir as ir

from onnxval.load.model import reads
from onnxval.numerics.convert import stored_array
from onnxval.numerics.difference import measure
from onnxval.numerics.margins import Array
from onnxval.ops import Trait, op_of
from onnxval.pairing.graphs import before_conversions
from onnxval.report import Difference

SUFFIX = "_quantized"
# A scale may be stored as float16.
SCALE_ERROR = 2.0**-10


def grid_of(levels: ir.Value) -> list[ir.Value | None]:
    """The scale and the zero point. Those of a bias keep the suffix."""
    stored, name = levels.graph.initializers if levels.graph else {}, levels.name or ""
    stem = name if f"{name}_scale" in stored else name.removesuffix(SUFFIX)
    return [stored.get(f"{stem}_{each}") for each in ("scale", "zero_point")]


class IntegerWeights:
    def __init__(self, reference: ir.Graph, twin: ir.Graph):
        self._theirs, ours = ({v.name or "": v for node in graph for v in reads(node)} for graph in (reference, twin))
        self._in_twin = {name.removesuffix(SUFFIX) for name in ours}

    def changed(self, node: ir.Node) -> Difference | None:
        """Of a weight that this node of the twin reads, the elements that are over a step from the reference's."""
        return next(filter(None, (self._difference(before_conversions(value)) for value in reads(node))), None)

    def _difference(self, levels: ir.Value) -> Difference | None:
        name = (levels.name or "").removesuffix(SUFFIX)
        weight = self._theirs.get(name)
        if weight is None or name == levels.name or levels.const_value is None:
            return None
        exact, integers, scale, zero = (_numbers(value) for value in (weight, levels, *grid_of(levels)))
        if exact is None or integers is None or scale is None or zero is None or self._may_be_folded(weight):
            return None
        if not levels.const_value.dtype.is_integer():
            return None
        readings = []
        for stored, step in _dequantized(integers, scale, zero, exact.shape):
            # A bias saturates where its channel's weights are all but zero.
            is_explained = (abs(stored - exact) <= step + SCALE_ERROR * abs(exact)) | (abs(stored) >= step * 2.0**30)
            readings.append(measure(name, exact, np.where(is_explained, exact, stored)))
        closest = min(readings, key=lambda each: each.differing, default=None)
        return closest if closest and closest.differing else None

    def _may_be_folded(self, weight: ir.Value) -> bool:
        """Whether the twin has lost a constant of a neighbour that a simplifier merges into such a weight."""
        readers = weight.consumers()
        beside = [other for node in readers for other in (*node.predecessors(), *node.successors())]
        constants = (v for other in beside if op_of(other).has(Trait.FOLDS_INTO_WEIGHTS) for v in reads(other))
        return any(v.name not in self._in_twin and ir.convenience.get_const_tensor(v) is not None for v in constants)


def _numbers(value: ir.Value | None) -> Array | None:
    tensor = None if value is None else ir.convenience.get_const_tensor(value)
    return None if tensor is None else stored_array(tensor).astype(np.float64)


def _dequantized(integers: Array, scale: Array, zero: Array, shape: tuple[int, ...]) -> Iterator[tuple[Array, Array]]:
    """Each reading of this shape, with its steps. The quantizer may transpose, and does not name the scales' axis."""
    for levels in (integers, *([integers.swapaxes(-1, -2)] if integers.ndim > 1 else [])):
        axes = [0] if scale.size == 1 else [axis for axis, length in enumerate(shape) if length == scale.size]
        for axis in axes if levels.shape == shape and zero.size in (1, scale.size) else ():
            along = [-1 if each == axis else 1 for each in range(len(shape))]
            yield (levels - zero.reshape(along)) * scale.reshape(along), scale.reshape(along)
