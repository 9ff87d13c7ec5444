"""Which element types a kernel covers."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from onnxval.interpreter.element_types import Adapter, Unsupported, require, tensors_only
from onnxval_ops.dense import FLOATS


def covering(*dtypes: torch.dtype, inputs: slice = slice(1)) -> Adapter:
    """Pass on the node unless those inputs have these types and the launcher implements the case."""

    def adapter(function: Callable[..., Any], values: Sequence[Any], keywords: dict[str, Any]) -> tuple[Any, ...]:
        for value in values[inputs]:
            require(value is None or getattr(value, "dtype", None) in dtypes, "this element type in Triton")
        try:
            return tensors_only(function, values, keywords)
        except NotImplementedError as error:
            raise Unsupported(str(error)) from error

    return adapter


all_floats = covering(*FLOATS, inputs=slice(None))
first_float = covering(*FLOATS)
