"""Entries for the operators of the `onnxval` domain: each call is one kernel, in place of its ONNX expansion."""

from typing import Any

import torch
from torch import Tensor

from onnxval.interpreter.element_types import require
from onnxval.interpreter.ops.custom import present
from onnxval.interpreter.table import Table
from onnxval.load.model import CUSTOM_DOMAIN
from onnxval_ops.instance_norm_infer import instance_norm_infer
from onnxval_ops.preprocess import preprocess
from onnxval_ops.warp_perspective import warp_perspective

CUSTOM = Table()


@CUSTOM.operator("InstanceNormInfer", domain=CUSTOM_DOMAIN)
def _instance_norm_infer(
    x: Tensor,
    mean: Tensor,
    variance: Tensor,
    gamma: Tensor | None = None,
    beta: Tensor | None = None,
    **attributes: Any,
) -> tuple[Tensor, Tensor, Tensor]:
    inputs = (x, mean, variance, present(gamma), present(beta))
    require(all(value is None or value.dtype in (torch.float32, torch.float16) for value in inputs), "this type")
    return instance_norm_infer(*inputs, **attributes)


@CUSTOM.operator("WarpPerspective", domain=CUSTOM_DOMAIN)
def _warp_perspective(images: Tensor, matrices: Tensor, index: Tensor | None = None, **attributes: Any) -> Tensor:
    require(images.dtype in (torch.float32, torch.uint8, torch.int8), f"images of {images.dtype}")
    if present(index) is None:
        return warp_perspective(images[: len(matrices)], matrices, **attributes)
    return warp_perspective(images, matrices, index, **attributes)


@CUSTOM.operator("Preprocess", domain=CUSTOM_DOMAIN)
def _preprocess(images: Tensor, **attributes: Any) -> Tensor:
    require(images.dtype == torch.uint8, f"images of {images.dtype}")
    return preprocess(images, **attributes)
