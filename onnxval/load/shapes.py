"""Choosing sizes for the dimensions that a model's inputs leave open."""

from __future__ import annotations

from collections.abc import Mapping

import onnx_ir as ir

from onnxval.errors import InputError
from onnxval.load.fit import Shape, declared_shape, quoted, shape_fits, shape_text
from onnxval.load.images import image_axes
from onnxval.load.model import Model

# A multiple of every usual stride.
IMAGE_SIDE = 256
OTHER_SIZE = 16


def fed_inputs(model: Model) -> dict[str, ir.Value]:
    return {value.name or "": value for value in model.graph.inputs if not value.is_initializer()}


def check_names(model: Model, named: Mapping[str, object], option: str) -> None:
    inputs = fed_inputs(model)
    if unknown := [name for name in named if name and name not in inputs]:
        raise InputError(f"{option} names {quoted(unknown)}, but the model's inputs are {quoted(inputs)}")


def checked_shapes(model: Model, shapes: Mapping[str, tuple[int, ...]]) -> dict[str, tuple[int, ...]]:
    """The user's shapes by input name. A shape with no name is that of the only input."""
    check_names(model, shapes, "--input-shapes")
    inputs = fed_inputs(model)
    if "" in shapes and len(inputs) != 1:
        raise InputError(f"--input-shapes needs NAME:SHAPE, as the model's inputs are {quoted(inputs)}")
    named = {name or next(iter(inputs)): shape for name, shape in shapes.items()}
    for name, shape in named.items():
        if not shape_fits(shape, declared := declared_shape(inputs[name])):
            raise InputError(
                f"--input-shapes gives {name!r} the shape {shape_text(shape)}, "
                f"but the model takes {shape_text(declared)}"
            )
    return named


def complete_shapes(model: Model, given: Mapping[str, tuple[int, ...]]) -> dict[str, tuple[int, ...]]:
    """A shape for every input. Dimensions that share a symbol share a size."""
    inputs = fed_inputs(model)
    declared = {name: declared_shape(value) for name, value in inputs.items()}
    symbols = {
        dim: size
        for name, shape in given.items()
        for dim, size in zip(declared[name] or (), shape, strict=False)
        if _is_symbol(dim)
    }
    shapes = dict(given)
    # Inputs of higher rank say more about what a symbol means.
    for name in sorted(inputs, key=lambda name: -len(declared[name] or ())):
        if name in shapes:
            continue
        if (dims := declared[name]) is None:
            raise InputError(f"the model declares no shape for its input {name!r}: give --input-shapes {name}:[...]")
        sizes = []
        for axis, dim in enumerate(dims):
            size = dim if isinstance(dim, int) else _usual_size(inputs[name], dims, axis)
            sizes.append(symbols.setdefault(dim, size) if _is_symbol(dim) else size)
        shapes[name] = tuple(sizes)
    return {name: shapes[name] for name in inputs}


def _is_symbol(dim: int | str | None) -> bool:
    """Paddle and others write the same placeholder for every open dimension."""
    return isinstance(dim, str) and dim not in ("", "?", "-1", "None")


def _usual_size(value: ir.Value, dims: Shape, axis: int) -> int:
    if size := _size_from_weights(value, axis, len(dims)):
        return size
    channel, height, width = image_axes(dims) or (None, None, None)
    # [batch, points, 3] is no image.
    if axis in (height, width) and (len(dims) == 4 or channel == 0 or value.dtype == ir.DataType.UINT8):
        return IMAGE_SIDE
    if axis == channel:
        return 3
    return 1 if "batch" in str(dims[axis]).lower() or (axis == 0 and len(dims) > 1) else OTHER_SIZE


def _size_from_weights(value: ir.Value, axis: int, rank: int) -> int | None:
    for node, position in value.uses():
        weights = node.inputs[1] if position == 0 and len(node.inputs) > 1 else None
        if weights is None or weights.const_value is None:
            continue
        shape = weights.const_value.shape.numpy()
        if node.op_type == "Conv" and axis == 1:
            return shape[1] * node.attributes.get_int("group", 1)
        if node.op_type == "MatMul" and axis == rank - 1:
            return shape[-2:][0]
    return None
