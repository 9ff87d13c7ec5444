"""Fitting a user's arrays to a model's inputs: by name, type and shape."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from onnxval.errors import InputError
from onnxval.load.limits import check_size
from onnxval.load.model import Model, Value

Shape = Sequence[int | str | None]
_NAMES_SHOWN = 6


def fit_inputs(model: Model, given: Mapping[str, Any], source: str) -> tuple[dict[str, Value], list[str]]:
    """The values in the model's order and types, and a note for each change. `source` names them in errors."""
    notes: list[str] = []
    named = _by_name(model, given, source, notes)
    arrays = {}
    for value in model.graph.inputs:
        if value.name in named:
            try:
                arrays[value.name] = _fit(named[value.name], value, value.type, notes)
            except InputError as error:
                raise InputError(f"{source}: the input {value.name!r} {error}") from error
            if value.is_initializer():
                notes.append(f"the input {value.name!r} replaces the model's initializer of that name")
    return arrays, list(dict.fromkeys(notes))


def declared_shape(value: ir.Value) -> Shape | None:
    if value.shape is None:
        return None
    return [(dim if dim >= 0 else None) if isinstance(dim, int) else dim.value for dim in value.shape]


def shape_fits(shape: Sequence[int], declared: Shape | None) -> bool:
    return declared is None or (
        len(shape) == len(declared)
        and all(size == dim for size, dim in zip(shape, declared, strict=True) if isinstance(dim, int))
    )


def shape_text(shape: Shape | None) -> str:
    return "any shape" if shape is None else f"[{','.join('?' if dim is None else str(dim) for dim in shape)}]"


def quoted(names: Iterable[object]) -> str:
    listed = [repr(name) for name in names]
    rest = f" and {len(listed) - _NAMES_SHOWN} more" if len(listed) > _NAMES_SHOWN else ""
    return ", ".join(listed[:_NAMES_SHOWN]) + rest or "nothing"


def family(dtype: np.dtype[Any]) -> str:
    """One of bool, int, float, complex, string and void, with the ml_dtypes types in their families."""
    if dtype.kind in "OSUT":
        return "string"
    return next((name for name in ("bool", "int", "float", "complex") if name in dtype.name), "void")


def _by_name(model: Model, given: Mapping[str, Any], source: str, notes: list[str]) -> dict[str, Any]:
    known = {value.name for value in model.graph.inputs}
    required = [spec.name for spec in model.inputs]
    if given and not known & set(given) and set(given) == {f"arr_{index}" for index in range(len(given))}:
        if len(given) != len(required):
            raise InputError(
                f"{source} holds {len(given)} unnamed array(s), but the model's inputs are {quoted(required)}: "
                "save them by name, with numpy.savez(file, name=array)"
            )
        if len(required) > 1:
            notes.append(f"unnamed arrays were taken in the order of the model's inputs: {quoted(required)}")
        return {name: given[f"arr_{index}"] for index, name in enumerate(required)}
    empty = {value.name or "": None for value in model.graph.inputs if isinstance(value.type, ir.OptionalType)}
    if missing := [name for name in required if name not in given and name not in empty]:
        raise InputError(
            f"{source} lacks the input {quoted(missing)}: it holds {quoted(given)}, "
            f"and the model's inputs are {quoted(required)}"
        )
    if extra := [name for name in given if name not in known]:
        notes.append(f"ignored {quoted(extra)}: the model has no such input")
    return {**empty, **given}


def _fit(given: Any, value: ir.Value, declared: ir.TypeProtocol | None, notes: list[str]) -> Value:
    if isinstance(declared, ir.OptionalType):
        return None if given is None else _fit(given, value, declared.elem_type, notes)
    if isinstance(declared, ir.SequenceType):
        if not (isinstance(given, list | tuple) or np.ndim(given)):
            raise InputError("is a sequence: give a list of arrays")
        return [_fit(item, value, declared.elem_type, notes) for item in given]
    if declared is None and isinstance(given, dict | list):
        return given
    array = _as_array(given)
    check_size("alone", array.nbytes)
    if declared is not None and declared.dtype:
        dtype = declared.dtype.numpy()
        if isinstance(given, int | list | tuple) and family(dtype) == "float" and family(array.dtype) == "int":
            array = array.astype(np.float64)
        if array.dtype != dtype and family(array.dtype) != "string":
            notes.append(f"the input {value.name!r} was converted from {array.dtype.name} to {dtype.name}")
        array = _convert(array, dtype)
    return np.asarray(_check_shape(array, declared_shape(value)), order="C")


def _as_array(given: Any) -> NDArray[Any]:
    if hasattr(given, "detach"):
        tensor = given.detach().cpu()
        # NumPy has no bfloat16 or float8 of its own; float32 holds them exactly.
        given = tensor.float() if any(name in str(tensor.dtype) for name in ("bfloat", "float8")) else tensor
        given = given.numpy()
    try:
        array = np.asarray(given)
    except ValueError as error:
        raise InputError("is not an array: its rows differ in length") from error
    if array.dtype.kind == "O" and not all(isinstance(item, str | bytes) for item in array.flat):
        raise InputError(f"is not an array of numbers or strings (it is a {type(given).__name__})")
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))


def _convert(array: NDArray[Any], dtype: np.dtype[Any]) -> NDArray[Any]:
    have, want = family(array.dtype), family(dtype)
    if have == want == "string":
        texts = [item.decode(errors="replace") if isinstance(item, bytes) else str(item) for item in array.flat]
        return np.array(texts, dtype=object).reshape(array.shape)
    if array.dtype == dtype:
        return array
    # numpy.save writes bfloat16 and float8 as bare bytes.
    if have == "void" and not array.dtype.names and dtype.isbuiltin != 1 and array.itemsize == dtype.itemsize:
        return array.view(dtype)
    if have != want and {have, want} != {"bool", "int"}:
        found, wanted = ("string" if family(type_) == "string" else type_.name for type_ in (array.dtype, dtype))
        raise InputError(f"has the type {found}, but the model takes {wanted}: convert it")
    with np.errstate(all="ignore"):
        converted = array.astype(dtype)
        lost = np.isfinite(array) & ~np.isfinite(converted) if want in ("float", "complex") else converted != array
    if lost.any():
        raise InputError(f"holds the value {array[lost][0]}, which the model's {dtype.name} cannot hold")
    return converted


def _check_shape(array: NDArray[Any], declared: Shape | None) -> NDArray[Any]:
    if shape_fits(array.shape, declared):
        return array
    if not declared and array.shape == (1,):
        return array.reshape(())
    hint = ""
    if shape_fits((1, *array.shape), declared):
        hint = ": add the batch axis"
    elif array.ndim == 4 and shape_fits(np.moveaxis(array, 3, 1).shape, declared):
        hint = ": move the channels first, with transpose(0, 3, 1, 2)"
    elif array.ndim == 4 and shape_fits(np.moveaxis(array, 1, 3).shape, declared):
        hint = ": move the channels last, with transpose(0, 2, 3, 1)"
    raise InputError(f"has the shape {shape_text(array.shape)}, but the model takes {shape_text(declared)}{hint}")
