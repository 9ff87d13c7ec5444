"""What a model's names, nodes and first outputs say about what its outputs are."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir

from onnxval.detections.metadata import Metadata
from onnxval.detections.rows import LARGEST_SHARE
from onnxval.load.model import Model, Value, reads, subgraphs
from onnxval.numerics.margins import Array, is_float, is_number, widen

BOX_NAME = "box|^dets?$|rect|proposal|^rois?$"
SCORE_NAME = "score|conf|prob"
LABEL_NAME = "label|class|cls|categor"
# What --detections can say besides which output plays which role.
OPTIONS = "order", "columns", "task"
INVERTED_SHARE = 0.1

_FILTERS = {"NonMaxSuppression", "NonZero", "Compress"}
RESHAPERS = {"Identity", "Cast", "Reshape", "Squeeze", "Unsqueeze", "Flatten"}
REQUANTIZERS = {"QuantizeLinear", "DequantizeLinear"}
_PICKERS = {"Gather", "GatherElements", "GatherND", "Compress", "Slice", "Transpose", "Concat", "Div"}


@dataclass
class SampleRun:
    """A model with one sample's inputs and outputs. `roles` holds what the user said, such as boxes=output0."""

    model: Model
    inputs: Mapping[str, Value]
    outputs: Mapping[str, Value]
    metadata: Metadata = field(default_factory=Metadata)
    roles: dict[str, str] = field(default_factory=dict)
    # Whether the user named the format, so that only the shapes must fit.
    asked: bool = False
    _selectors: dict[str, frozenset[ir.Node]] = field(default_factory=dict)

    @property
    def task(self) -> str | None:
        """What a YOLO predicts, where the user or the exporter says: detect, segment, pose or obb."""
        return self.roles.get("task", self.metadata.task)

    def tensors(self, role: str = "") -> dict[str, Array]:
        """The numeric outputs that may play the role: the one named for it, else all that have no other."""
        taken = {name for key, name in self.roles.items() if key not in OPTIONS}
        names = [self.roles[role]] if role in self.roles else [name for name in self.outputs if name not in taken]
        found = {name: self.outputs[name] for name in names}
        return {name: a for name, a in found.items() if is_number(a) or getattr(a, "dtype", None) == np.bool_}

    def floats(self, role: str = "") -> dict[str, Array]:
        return {name: widen(array) for name, array in self.tensors(role).items() if is_float(array)}

    def value(self, name: str) -> ir.Value:
        return next(value for value in self.model.graph.outputs if value.name == name)

    def maker(self, name: str) -> ir.Node | None:
        """The node that computed an output, looking through changes of shape and type."""
        return source(self.value(name), RESHAPERS | REQUANTIZERS).producer()

    def made_by(self, name: str, *op_types: str) -> bool:
        node = self.maker(name)
        return node is not None and node.op_type in op_types

    def selectors(self, name: str) -> frozenset[ir.Node]:
        """The nodes before an output that choose among rows."""
        if name not in self._selectors:
            nodes = (node for node in ancestors(self.value(name)) if node.op_type in _FILTERS or _is_top_k(node))
            self._selectors[name] = frozenset(map(_chooser, nodes))
        return self._selectors[name]

    def follows(self, name: str, *op_types: str) -> bool:
        return any(node.op_type in op_types for node in self.selectors(name))

    def is_filtered(self, name: str) -> bool:
        """Whether the graph has already dropped the rows that do not count."""
        return any(node.op_type != "TopK" for node in self.selectors(name))


def named(name: str, pattern: str) -> bool:
    return re.search(pattern, name, re.IGNORECASE) is not None


def source(value: ir.Value, through: set[str] = RESHAPERS) -> ir.Value:
    while (node := value.producer()) and node.op_type in through and node.inputs[0] is not None:
        value = node.inputs[0]
    return value


def row_source(value: ir.Value) -> ir.Node | None:
    """The node that made the numbers from which a value was picked."""
    node = source(value, RESHAPERS | _PICKERS).producer()
    return node and _chooser(node)


def ancestors(value: ir.Value) -> Iterator[ir.Node]:
    """The nodes that a value is computed from, nearest first. A tensor's shape carries none of its rows."""
    waiting, seen = [value], set()
    for current in waiting:
        node = current.producer()
        if node is None or node in seen or node.op_type in ("Shape", "Size"):
            continue
        seen.add(node)
        yield node
        waiting += reads(node)
        waiting += [output for graph in subgraphs(node) for output in graph.outputs]


def suppression_indices(value: ir.Value) -> tuple[ir.Node, int | None] | None:
    """If a value is NonMaxSuppression's result, or one column of it: that node, and the column."""
    node, column = source(value).producer(), None
    if node is not None and node.op_type == "Gather" and node.attributes.get_int("axis", 0) in (1, -1):
        table, index = node.inputs
        constant = ir.convenience.get_const_tensor(index) if index is not None else None
        if table is None or constant is None or constant.size != 1:
            return None
        node, column = source(table, {"Identity", "Cast"}).producer(), int(constant.numpy().item()) % 3
    return (node, column) if node is not None and node.op_type == "NonMaxSuppression" else None


def within(values: Array, low: float, high: float) -> bool:
    """Whether no finite value lies outside the range."""
    return not (((values < low) | (values > high)) & np.isfinite(values)).any()


def are_scores(values: Array) -> bool:
    # A sigmoid's approximation, or a quantizer, can overshoot a little. Padding is often -1.
    return within(values[values != -1], -1e-3, 1.001)


def are_whole(values: Array) -> bool:
    return not (np.abs(values - np.rint(values)) > 0).any()


def are_corners(boxes: Array) -> bool:
    return not (boxes[..., 2:] < boxes[..., :2]).any()


def are_pixel_boxes(boxes: Array, order: str) -> bool:
    """Whether nearly all boxes have a size, and a typical one lies too far out to be a share of the image."""
    boxes = boxes[np.isfinite(boxes).all(axis=-1)]
    sizes = boxes[:, 2:] - boxes[:, :2] if order == "xyxy" else boxes[:, 2:]
    sized = boxes[(sizes > 0).all(axis=1)]
    # A head that regresses distances freely gives a few of its background anchors a negative size.
    if not len(sized) or (sizes < 0).any(axis=1).mean() > INVERTED_SHARE:
        return False
    return bool((np.median(sized[:, 2:] if order == "xyxy" else sized, axis=0) > LARGEST_SHARE).all())


def _chooser(node: ir.Node) -> ir.Node:
    """Each output may have a Compress or a NonZero of its own, but they share the node that makes the mask."""
    if node.op_type not in ("Compress", "NonZero") or (mask := node.inputs[-1]) is None:
        return node
    return source(mask, RESHAPERS | {"Expand"}).producer() or node


def _is_top_k(node: ir.Node) -> bool:
    # Exporters for TensorRT and the like put suppression in an operator of their own.
    return node.op_type == "TopK" or named(node.op_type, "nms|detectionoutput")
