"""Quantized operators: ONNX Runtime's levels must be roundings of the table's real values."""

import ml_dtypes
import numpy as np
import pytest
from ops.semantics.nodes import assert_like_ort, make_node, on_table, widened

from graphs import normal
from onnxval.interpreter.replay import replay
from onnxval.numerics.convert import to_numpy, to_torch
from onnxval.ops import op_of
from onnxval.ops.quantization import unrounded

MICROSOFT = {"domain": "com.microsoft", "opset": 1}


def levels(*shape, dtype=np.uint8, seed=0):
    # Seven bits for int8, since ONNX Runtime's AVX2 kernels saturate beyond them.
    return np.random.default_rng(seed).integers(*((0, 256) if dtype == np.uint8 else (-64, 64)), shape).astype(dtype)


def scale_and_zero(scale, zero=121, dtype=np.uint8):
    return [np.array(scale, np.float32), np.array(zero, dtype)]


IMAGE = [levels(2, 4, 7, 7), *scale_and_zero(0.021)]
OTHER = [levels(2, 4, 7, 1, seed=1), *scale_and_zero(0.033, 90)]
MATRIX = [levels(5, 9), *scale_and_zero(0.021)]
PER_CHANNEL = scale_and_zero(np.linspace(0.01, 0.02, 6), [0] * 6, np.int8)
BIAS = np.arange(6, dtype=np.int32) * 700
OUT = scale_and_zero(0.047, 101)

ROUNDING = [
    ("QuantizeLinear", [normal(3, 6), *PER_CHANNEL], {}),
    ("QuantizeLinear", [normal(3, 6), OUT[0]], {"opset": 10}),
    ("QuantizeLinear", [normal(3, 6), *scale_and_zero(1e-4, 7, np.int16)], MICROSOFT),
    ("QuantizeLinear", [normal(3, 6), *scale_and_zero(0.2, 1, ml_dtypes.int4)], {"opset": 21}),
    ("DynamicQuantizeLinear", [normal(30, 6)], {"outputs": 3}),
    (
        "QLinearConv",
        [*IMAGE, levels(6, 2, 3, 3, dtype=np.int8), *PER_CHANNEL, *OUT, BIAS],
        {"group": 2, "pads": [1] * 4},
    ),
    ("QLinearMatMul", [*MATRIX, levels(9, 6, dtype=np.int8), *PER_CHANNEL, *OUT], {}),
    (
        "QGemm",
        [*MATRIX, levels(6, 9, dtype=np.int8), *PER_CHANNEL, BIAS, *OUT],
        {"transB": 1, "alpha": 0.7, **MICROSOFT},
    ),
    ("QLinearAdd", [*IMAGE, *OTHER, *OUT], MICROSOFT),
    ("QLinearMul", [*IMAGE, *OTHER, *OUT], MICROSOFT),
    ("QLinearConcat", [*OUT, *IMAGE, *OTHER], {"axis": -1, **MICROSOFT}),
    ("QLinearSigmoid", [*IMAGE, *scale_and_zero(1 / 256, 0)], MICROSOFT),
    ("QLinearLeakyRelu", [*IMAGE, *OUT], {"alpha": 0.1, **MICROSOFT}),
    ("QLinearAveragePool", [*IMAGE, *OUT], {"kernel_shape": [3, 3], "pads": [1] * 4, **MICROSOFT}),
    ("QLinearAveragePool", [*IMAGE, *OUT], {"kernel_shape": [2, 2], "channels_last": 1, **MICROSOFT}),
    ("QLinearGlobalAveragePool", [*IMAGE, *scale_and_zero(0.004)], {"channels_last": 0, **MICROSOFT}),
    ("QLinearGlobalAveragePool", [*IMAGE, *scale_and_zero(0.004)], {"channels_last": 1, **MICROSOFT}),
]


@pytest.mark.parametrize(("op_type", "inputs", "keywords"), ROUNDING, ids=[case[0] for case in ROUNDING])
def test_levels_are_roundings_of_the_real_value(device, op_type, inputs, keywords):
    node = make_node(op_type, inputs, **keywords)
    steps = unrounded(op_of(node), node, to_torch(widened(inputs), device))
    limits = ml_dtypes.iinfo(steps.dtype)
    real = to_numpy(steps.value + steps.zero_point).clip(limits.min, limits.max)
    assert real.dtype == np.float64
    assert (real != real.round()).mean() > 0.3
    for result in (replay(node, inputs)[0], on_table(node, inputs, device)[0]):
        assert (result.dtype, result.shape) == (steps.dtype, real.shape)
        # Half a step, and the float32 rounding of the real value.
        assert (abs(result.astype(np.float64) - real) <= 0.5 + 2**-22 * limits.max).all()


def test_dynamic_quantization_of_zeros(device):
    assert_like_ort(device, "DynamicQuantizeLinear", np.zeros(4, np.float32), outputs=3)


def test_integer_products_are_exact(device):
    zero = np.array(3, np.uint8)
    assert_like_ort(device, "MatMulInteger", levels(2, 3, 3000), levels(3000, 6), zero, levels(6))
    assert_like_ort(device, "ConvInteger", levels(1, 4, 6, 6), levels(4, 1, 3, 3), zero, zero, group=4, pads=[1] * 4)


def test_results_that_stay_real(device):
    assert_like_ort(device, "QGemm", *MATRIX, levels(9, 6, dtype=np.int8), *PER_CHANNEL, BIAS, **MICROSOFT)
    assert_like_ort(device, "DequantizeLinear", BIAS, PER_CHANNEL[0], axis=0)
    blocks = levels(3, 10, dtype=np.int8) // 8
    assert_like_ort(device, "DequantizeLinear", blocks.astype(ml_dtypes.int4), normal(3, 3), opset=21, block_size=4)


@pytest.mark.parametrize("quant_type", [0, 1])
def test_matmul_bnb4(device, quant_type):
    inputs = normal(2, 3, 21), levels(53), normal(7, seed=1)
    assert_like_ort(device, "MatMulBnb4", *inputs, K=21, N=5, block_size=16, quant_type=quant_type, **MICROSOFT)


@pytest.mark.parametrize(("bits", "zeros"), [(4, None), (4, "packed"), (4, "float"), (8, "packed")])
def test_matmul_n_bits(device, bits, zeros):
    zero_points = {None: None, "packed": levels(5, -(-3 * bits // 8), seed=1), "float": normal(5, 3) + 8}[zeros]
    inputs = normal(2, 3, 40), levels(5, 3, 2 * bits), normal(5, 3, seed=1), zero_points, None, normal(5)
    assert_like_ort(device, "MatMulNBits", *inputs, K=40, N=5, bits=bits, block_size=16, **MICROSOFT)
