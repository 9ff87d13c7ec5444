"""Entries for the kernels that follow ONNX Runtime CPU's arithmetic. Their launchers take ONNX's newest attributes."""

from typing import Any

import torch
from torch import Tensor

from onnxval.interpreter.element_types import require
from onnxval.interpreter.table import Table
from onnxval.interpreter.triton_table.coverage import all_floats, covering, first_float
from onnxval_ops.dense import FLOATS
from onnxval_ops.grid_sample import grid_sample
from onnxval_ops.instance_norm import instance_norm
from onnxval_ops.nms import non_max_suppression
from onnxval_ops.resize import resize
from onnxval_ops.roi_align import roi_align

EXACT = Table(types=all_floats)
_resizable = covering(*FLOATS, torch.uint8, torch.int8)

EXACT.operator("InstanceNormalization")(instance_norm)
EXACT.operator("NonMaxSuppression", since=10, host=(2, 3, 4), types=covering(torch.float32))(non_max_suppression)
EXACT.operator("RoiAlign", since=16, types=first_float)(roi_align)
EXACT.operator("GridSample", since=20)(grid_sample)
EXACT.operator("Resize", since=11, host=(1, 2, 3), types=_resizable)(resize)


@EXACT.operator("RoiAlign", since=10, types=first_float)
def roi_align_10(x: Tensor, rois: Tensor, batch_indices: Tensor, **attributes: Any) -> Tensor:
    return roi_align(x, rois, batch_indices, coordinate_transformation_mode="output_half_pixel", **attributes)


@EXACT.operator("GridSample", since=16)
def grid_sample_16(x: Tensor, grid: Tensor, *, mode: str = "bilinear", **attributes: Any) -> Tensor:
    return grid_sample(x, grid, mode=mode.removeprefix("bi"), **attributes)


@EXACT.operator("Upsample", since=7, host=(1,), types=_resizable)
@EXACT.operator("Resize", since=10, host=(1,), types=_resizable)
def resize_10(x: Tensor, scales: Tensor | list[float], *, mode: str = "nearest") -> Tensor:
    """ORT rounds to the nearest pixel downwards on an axis that grows, and upwards on one that shrinks."""
    mode = mode.removeprefix("bi")
    factors = scales.tolist() if isinstance(scales, Tensor) else scales
    grows, shrinks = any(factor > 1 for factor in factors), any(factor < 1 for factor in factors)
    require(mode != "nearest" or not (grows and shrinks), "nearest Resize-10 that both grows and shrinks")
    rounding = "ceil" if shrinks else "floor"
    return resize(x, None, factors, mode=mode, coordinate_transformation_mode="asymmetric", nearest_mode=rounding)
