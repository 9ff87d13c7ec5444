"""The table as the oracle uses it: every node computed in float64 from widened inputs."""

from dataclasses import replace

import torch

from onnxval.ops import OPERATORS, Table

_FLOATS = (torch.float16, torch.bfloat16, torch.float32)
_SET_THEIR_OWN_TYPE = {"Cast", "ConstantOfShape", "EyeLike"}


def _widen(value):
    if isinstance(value, list):
        return [_widen(item) for item in value]
    return value.double() if getattr(value, "dtype", None) in _FLOATS else value


def _narrow(value, like, must_be_wide):
    if isinstance(like, list):
        return [_narrow(*pair, must_be_wide) for pair in zip(value, like, strict=True)]
    if not isinstance(like, torch.Tensor):
        return value
    assert not must_be_wide or like.dtype not in _FLOATS or value.dtype == torch.float64, "precision was lost"
    return value.to(like.dtype)


def _in_float64(entry):
    def call(function, inputs, keywords):
        narrow = entry.types(function, inputs, keywords)
        widened = _widen(list(inputs))
        wide = entry.types(function, widened, {name: name != "native" and value for name, value in keywords.items()})
        must_be_wide = entry.op_type not in _SET_THEIR_OWN_TYPE and any(
            getattr(value, "dtype", None) == torch.float64 for value in widened
        )
        return tuple(_narrow(*pair, must_be_wide) for pair in zip(wide, narrow, strict=True))

    return call


def float64_table():
    """Results are rounded to the model's types between nodes."""
    return Table(replace(op, types=_in_float64(op)) for op in OPERATORS)
