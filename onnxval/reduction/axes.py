"""Which axes of a node's tensors must be cut together, such as a Conv's input channels and its weight's."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import onnx

# A tensor's name and one of its axes.
Axis: TypeAlias = tuple[str, int]
Shapes: TypeAlias = Mapping[str, Sequence[int]]

# A letter for each axis of each input, then of the first output. Axes with the same letter are cut together, and "-"
# is never cut. "*" stands for the remaining axes, which are cut with the others' in the same place.
_NORMALISATION = "nc*,c,c,c,c>nc*"
_SIGNATURES = {
    "BatchNormalization": _NORMALISATION,
    "InstanceNormalization": _NORMALISATION,
    "GroupNormalization": _NORMALISATION,
    "InstanceNormInfer": _NORMALISATION,
    "RoiAlign": "nchw,r-,r>rc--",
    "NonMaxSuppression": "nb-,ncb>--",
    "ScatterND": "-*,u-,u*>-*",
}
# The inputs that hold sizes, pads or axes, and have none of the data's axes.
_SETTINGS_FROM = dict.fromkeys(
    ["Resize", "Upsample", "Reshape", "Expand", "Pad", "Slice", "Tile", "Split", "Squeeze", "Unsqueeze", "TopK"], 1
)


def attribute(node: onnx.NodeProto, name: str, default: Any) -> Any:
    return next((onnx.helper.get_attribute_value(each) for each in node.attribute if each.name == name), default)


def is_depthwise(node: onnx.NodeProto, shapes: Shapes) -> bool:
    group = attribute(node, "group", 1)
    return (
        node.op_type in ("Conv", "ConvTranspose") and group > 1 and [*shapes.get(node.input[1], [])][:2] == [group, 1]
    )


def labels(node: onnx.NodeProto, shapes: Shapes) -> Iterator[tuple[Axis, str | None]]:
    """A label for each axis of the node's tensors; None for one that cannot be cut."""
    data = 1 if node.op_type.startswith("Reduce") else _SETTINGS_FROM.get(node.op_type, len(node.input))
    for name in node.input[data:]:
        yield from (((name, axis), None) for axis in range(len(shapes.get(name, ()))))
    if node.op_type in ("Reshape", "Flatten", "Squeeze", "Unsqueeze"):
        yield from _reshaped(node.input[0], node.output[0], shapes)
        return
    given, _, made = _signature(node, shapes).partition(">")
    patterns = [*given.split(","), *["*"] * data][:data] + [made] * len(node.output)
    for name, pattern in zip([*node.input[:data], *node.output], patterns, strict=True):
        rank = len(shapes.get(name, ()))
        head, star, tail = pattern.partition("*")
        # Numbered from the end, as in broadcasting.
        middle = [str(place) for place in range(rank - len(head) - len(tail), 0, -1)] if star else []
        letters = [*head, *middle, *tail]
        if len(letters) == rank:
            yield from (((name, axis), None if letter == "-" else letter) for axis, letter in enumerate(letters))


def _signature(node: onnx.NodeProto, shapes: Shapes) -> str:
    ranks = [len(shapes.get(name, ())) for name in node.input]
    if node.op_type in ("Conv", "ConvTranspose"):
        window = "-" * (ranks[1] - 2)
        if is_depthwise(node, shapes):
            return f"nc*,c-{window},c>nc*"
        if attribute(node, "group", 1) > 1:
            return f"n-*,--{window},->n-*"
        return f"nc*,{'mc' if node.op_type == 'Conv' else 'cm'}{window},m>nm*"
    if node.op_type in ("MatMul", "MatMulInteger"):
        rows, columns = "m" * (ranks[0] > 1), "n" * (ranks[1] > 1)
        return f"*{rows}k,*k{columns},m,n>*{rows}{columns}"
    if node.op_type == "Gemm":
        a, b = "km" if attribute(node, "transA", 0) else "mk", "nk" if attribute(node, "transB", 0) else "kn"
        return f"{a},{b},{'mn' if ranks[2:] == [2] else 'n'}>mn"
    if node.op_type == "GridSample":
        return "ncabd"[: ranks[0]] + ",n*->nc*"
    return _SIGNATURES.get(node.op_type) or _by_attributes(node, ranks)


def _by_attributes(node: onnx.NodeProto, ranks: list[int]) -> str:
    letters = "abcdefghijklmnopqrstuvwxyz"[: ranks[0] if ranks else 0]
    if node.op_type == "Transpose":
        return f"{letters}>" + "".join(
            letters[axis] for axis in attribute(node, "perm", range(len(letters))[::-1]) if letters
        )
    if node.op_type in ("QuantizeLinear", "DequantizeLinear") and ranks[1] == 1:
        axis = attribute(node, "axis", 1)
        scales = letters[axis] if -len(letters) <= axis < len(letters) else "-"
        return f"{letters},{scales},{scales}>{letters}"
    return "*>*"


def _reshaped(source: str, result: str, shapes: Shapes) -> Iterator[tuple[Axis, str | None]]:
    """An axis survives a reshape if as many elements lie before it on both sides."""
    for name in (source, result):
        before = 1
        for axis, size in enumerate(shapes.get(name, ())):
            yield (name, axis), f"after {before}"
            before *= size
