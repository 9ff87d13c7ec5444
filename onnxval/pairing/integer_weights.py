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
from onnxval.report import Difference

SUFFIX = "_quantized"
# A scale may be stored as float16.
SCALE_ERROR = 2.0**-10
# A simplifier folds a node into a weight across so many others, such as a Dropout and a Reshape.
_FOLDING_REACH = 3
# Where an integer product takes the scales of its two factors.
_FACTOR_SCALES = 1, 4


def grid_of(levels: ir.Value) -> list[ir.Value | None]:
    """The scale and the zero point. Those of a bias keep the suffix."""
    stored, name = levels.graph.initializers if levels.graph else {}, levels.name or ""
    stem = name if f"{name}_scale" in stored else name.removesuffix(SUFFIX)
    return [stored.get(f"{stem}_{each}") for each in ("scale", "zero_point")]


class IntegerWeights:
    """It finds nothing unless that quantizer made the twin from a float model."""

    def __init__(self, reference: ir.Graph, twin: ir.Graph):
        self._theirs, ours = ({v.name or "": v for node in graph for v in reads(node)} for graph in (reference, twin))
        self._in_twin = {name.removesuffix(SUFFIX) for name in ours}
        self.applies = any(f"{name}{SUFFIX}" in ours and f"{name}{SUFFIX}" not in self._theirs for name in self._theirs)

    def changed(self, node: ir.Node) -> Difference | None:
        """Of a weight that this node of the twin reads, the elements that are over a step from the reference's."""
        for stored in map(_stored_behind, reads(node) if self.applies else ()):
            weight = self._theirs.get((stored.name or "").removesuffix(SUFFIX))
            found = weight and _difference(weight, stored, node)
            if weight and found and found.differing and not self._is_excused(weight, found, stored, node):
                return found
        return None

    def may_be_folded(self, node: ir.Node) -> bool:
        """Whether the twin has lost a constant that a simplifier could merge into this node of the reference."""
        before, after = {node}, {node}
        for _ in range(_FOLDING_REACH):
            before |= {other for each in before for other in each.predecessors()}
            after |= {other for each in after for other in each.successors()}
        constants = (v for each in before | after if op_of(each).has(Trait.FOLDS_INTO_WEIGHTS) for v in reads(each))
        return any(v.name not in self._in_twin and ir.convenience.get_const_tensor(v) is not None for v in constants)

    def _is_excused(self, weight: ir.Value, found: Difference, stored: ir.Value, node: ir.Node) -> bool:
        """Two exports may give one generated name to different weights, which then have nothing in common."""
        others = (_difference(each, stored, node) for each in self._theirs.values() if abs(found.cosine) < 0.5)
        return any(map(self.may_be_folded, weight.consumers())) or any(each and not each.differing for each in others)


def _stored_behind(value: ir.Value) -> ir.Value:
    while (node := value.producer()) and op_of(node).has(Trait.CONVERTS | Trait.MOVES_DATA) and node.inputs[0]:
        if any(each and ir.convenience.get_const_tensor(each) is None for each in node.inputs[1:]):
            break
        value = node.inputs[0]
    return value


def _difference(weight: ir.Value, stored: ir.Value, node: ir.Node) -> Difference | None:
    """None if the two cannot be compared. `node` is the twin's that reads `stored`."""
    theirs, ours = map(ir.convenience.get_const_tensor, (weight, stored))
    if theirs is None or ours is None or theirs.size != ours.size or not theirs.dtype.is_floating_point():
        return None
    exact, readings = stored_array(theirs).astype(np.float64), []
    for values, step in _readings(weight, stored, node, exact.shape):
        # A bias saturates where its channel's weights are all but zero.
        is_saturated = (step > 0) & (abs(values) >= step * 2.0**30)
        is_explained = np.isclose(values, exact, SCALE_ERROR, 0, equal_nan=True) | (abs(values - exact) <= step)
        readings.append(measure(weight.name or "", exact, np.where(is_explained | is_saturated, exact, values)))
    return min(readings, key=lambda each: each.differing, default=None)


def _readings(
    weight: ir.Value, stored: ir.Value, node: ir.Node, shape: tuple[int, ...]
) -> Iterator[tuple[Array, Array]]:
    """The real numbers that `stored` may stand for, with their steps. The names do not tell the scales' axis."""
    levels, (scale, zero), reader = _numbers(stored), _parameters(weight, stored, node), weight.consumers()[0]
    if levels is None or scale is None or zero is None or zero.size not in (1, scale.size):
        return
    # The quantizer turns such a Gemm into a MatMul, and has recurrent weights the other way round.
    may_be_turned = levels.ndim > 1 and (reader.attributes.get_int("transB") or "hidden_size" in reader.attributes)
    for layout in (levels, *([levels.swapaxes(-1, -2)] if may_be_turned else [])):
        axes = [0] if scale.size == 1 else [axis for axis, length in enumerate(shape) if length == scale.size]
        for axis in axes if layout.shape == shape else ():
            along = [-1 if each == axis else 1 for each in range(len(shape))]
            step = scale.reshape(along)
            yield (layout - zero.reshape(along)) * step, step * (stored.name != weight.name)


def _parameters(weight: ir.Value, stored: ir.Value, node: ir.Node) -> tuple[Array | None, Array | None]:
    """The scale and the zero point. A bias may have stayed float32, or may take its scale from its node's factors."""
    kind = getattr(ir.convenience.get_const_tensor(stored), "dtype", None)
    if stored.name == weight.name:
        return (np.ones(1), np.zeros(1)) if kind == ir.DataType.FLOAT else (None, None)
    scale, zero = map(_numbers, grid_of(stored))
    if scale is None and kind == ir.DataType.INT32 and len(node.inputs) > max(_FACTOR_SCALES):
        first, second = (_numbers(node.inputs[position]) for position in _FACTOR_SCALES)
        beta = weight.consumers()[0].attributes.get_float("beta", 1.0)
        return (None, None) if first is None or second is None else (first * second * beta, np.zeros(1))
    return (scale, zero) if kind is not None and kind.is_integer() else (None, None)


def _numbers(value: ir.Value | None) -> Array | None:
    tensor = None if value is None else ir.convenience.get_const_tensor(value)
    return None if tensor is None else stored_array(tensor).astype(np.float64)
