"""Entries for the kernels that sum: convolutions, matrix products, pooling, normalisation and reductions."""

import functools
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from onnxval.interpreter.element_types import require
from onnxval.interpreter.geometry import Window, reduction_axes, softmax_layout, transposed_window, window
from onnxval.interpreter.ops.pooling import pool_window
from onnxval.interpreter.table import Table
from onnxval.interpreter.triton_table.coverage import all_floats, first_float
from onnxval_ops.batch_norm import batch_norm
from onnxval_ops.conv import conv, conv_transpose
from onnxval_ops.layer_norm import layer_norm
from onnxval_ops.matmul import gemm, matmul
from onnxval_ops.pool import pool
from onnxval_ops.reduce import reduce
from onnxval_ops.softmax import softmax

SUMS = Table(types=all_floats)
operator = SUMS.operator

_REDUCTIONS = {
    **{f"Reduce{name}": name.lower() for name in ("Sum", "Mean", "Prod", "Max", "Min", "L1", "L2")},
    "ReduceSumSquare": "sum_square",
    "ReduceLogSum": "log_sum",
    "ReduceLogSumExp": "log_sum_exp",
}


def _explicit(sliding: Window) -> dict[str, Any]:
    """The launchers take no auto_pad or output_shape."""
    return {"strides": sliding.strides, "dilations": sliding.dilations, "pads": sliding.begin + sliding.end}


def _kernel_shape(w: Tensor, stated: Sequence[int] | None) -> Sequence[int]:
    if stated and list(stated) != list(w.shape[2:]):
        raise ValueError(f"kernel_shape {list(stated)} does not fit weights of shape {list(w.shape)}")
    return w.shape[2:]


@operator("Conv")
def convolution(
    x: Tensor, w: Tensor, b: Tensor | None = None, *, group: int = 1, kernel_shape: Any = None, **placing: Any
) -> Tensor:
    return conv(x, w, b, group=group, **_explicit(window(x.shape[2:], _kernel_shape(w, kernel_shape), **placing)))


@operator("ConvTranspose")
def transposed_convolution(
    x: Tensor, w: Tensor, b: Tensor | None = None, *, group: int = 1, kernel_shape: Any = None, **placing: Any
) -> Tensor:
    sliding = transposed_window(x.shape[2:], _kernel_shape(w, kernel_shape), **placing)
    return conv_transpose(x, w, b, group=group, **_explicit(sliding))


operator("MatMul")(matmul)


@operator("Gemm", since=7)
def general_product(
    a: Tensor, b: Tensor, c: Tensor | None = None, *, transA: int = 0, transB: int = 0, **factors: float
) -> Tensor:
    require(a.ndim == 2, "Gemm of a vector or of a batch")
    return gemm(a.T if transA else a, b.T if transB else b, c, **factors)


def _pooled(
    mode: str, x: Tensor, kernel_shape: Sequence[int], count_include_pad: int = 0, ceil_mode: int = 0, **placing: Any
) -> Tensor:
    sliding = pool_window(x, kernel_shape, ceil_mode=ceil_mode, **placing)
    counted = bool(count_include_pad)
    return pool(mode, x, kernel_shape, ceil_mode=bool(ceil_mode), count_include_pad=counted, **_explicit(sliding))


operator("AveragePool")(functools.partial(_pooled, "average"))


@operator("MaxPool")
def max_pool(x: Tensor, *, storage_order: int = 0, output_count: int = 1, **attributes: Any) -> Tensor:
    require(output_count == 1, "MaxPool with indices")
    return _pooled("max", x, **attributes)


def _global_pool(kind: str, x: Tensor) -> Tensor:
    return reduce(kind, x, range(2, x.ndim))


def _reduced(kind: str, x: Tensor, axes: Any = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0) -> Tensor:
    return reduce(kind, x, reduction_axes(x.ndim, axes, noop_with_empty_axes), keepdims=bool(keepdims))


def _softmax(log: bool, x: Tensor, *, axis: int | None = None, opset: int) -> Tensor:
    shape, axis = softmax_layout(x.shape, axis, opset)
    return softmax(x.reshape(shape), axis, log=log).reshape(x.shape)


operator("GlobalAveragePool")(functools.partial(_global_pool, "mean"))
operator("GlobalMaxPool")(functools.partial(_global_pool, "max"))
for _op_type, _kind in _REDUCTIONS.items():
    operator(_op_type, host=(1,), types=first_float)(functools.partial(_reduced, _kind))
operator("Softmax")(functools.partial(_softmax, False))
operator("LogSoftmax")(functools.partial(_softmax, True))


@operator("LayerNormalization")
def layer_normalization(*inputs: Tensor, stash_type: int = 1, **attributes: Any) -> tuple[Tensor, Tensor, Tensor]:
    require(stash_type == 1, f"stash_type={stash_type}")
    require(all(x.dtype == inputs[0].dtype for x in inputs), "weights of another type than the input")
    return layer_norm(*inputs, **attributes)


@operator("BatchNormalization", since=7)
def batch_normalization(
    *inputs: Tensor, epsilon: float = 1e-5, momentum: float = 0.9, spatial: int = 1, training_mode: int = 0
) -> Tensor:
    require(spatial and not training_mode, "BatchNormalization in training, or with statistics for each pixel")
    return batch_norm(*inputs, epsilon=epsilon)
