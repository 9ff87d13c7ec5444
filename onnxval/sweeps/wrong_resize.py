"""A deliberately wrong kernel, which `onnxval demo` passes as `--kernels`."""

from typing import Any

import torch

import onnxval
from onnxval_ops.resize import resize


@onnxval.kernel("Resize")
def resize_without_half_pixel(*inputs: torch.Tensor | None, **attributes: Any) -> torch.Tensor:
    # The mistake: pixel i is taken to lie at i, not at i + 0.5.
    return resize(*inputs, **attributes | {"coordinate_transformation_mode": "asymmetric"})  # type: ignore[arg-type]
