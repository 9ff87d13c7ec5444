"""Single nodes through the Triton layer, against ONNX Runtime's CPU provider."""

import numpy as np
import onnx
import pytest

from graphs import normal
from on_ort import assert_same_bits, floats, on_ort, with_specials
from onnxval.errors import ProviderError
from onnxval.interpreter.run import Interpreter
from onnxval.load.model import load_model
from onnxval.ops import OPERATORS, triton_operators

IMAGE = normal(2, 4, 7, 9)
SPECIAL = with_specials(IMAGE)
FILTERS = normal(8, 4, 2, 3, seed=1)
SPREAD = normal(4, 3, 3, 2, seed=1)
CHANNELS = [np.abs(normal(4, seed=seed)) for seed in range(4)]
ROIS = [floats([0.5, 1, 6, 5], [2, 2, 2.2, 2.1]), np.array([1, 0])]
GRID = normal(2, 3, 5, 2, seed=2)


def on_triton(device, op_type, inputs, opset=19, outputs=("y",), all_kernels=True, **attributes):
    """The node's first output, and the layer that made it."""
    feeds = {f"x{i}": value for i, value in enumerate(inputs) if value is not None}
    names = [f"x{i}" if value is not None else "" for i, value in enumerate(inputs)]
    declared = [[onnx.helper.make_empty_tensor_value_info(name) for name in side] for side in (feeds, outputs)]
    graph = onnx.helper.make_graph([onnx.helper.make_node(op_type, names, outputs, "n", **attributes)], "g", *declared)
    model = load_model(onnx.helper.make_model(graph, opset_imports=[onnx.helper.make_opsetid("", opset)]))
    interpreter = Interpreter(model, device, [("triton", triton_operators(all_kernels)), ("torch", OPERATORS)])
    return interpreter.run(feeds)["y"], interpreter.ran_on["n"]


def case(op_type, *inputs, **attributes):
    label = " ".join([op_type, *(f"{name}={value}" for name, value in attributes.items())])
    return pytest.param(op_type, inputs, attributes, id=label)


SAME_BITS = [
    *(case(name, SPECIAL) for name in ("Relu", "Neg", "Round", "Sign", "LeakyRelu", "HardSigmoid", "HardSwish")),
    *(case(name, SPECIAL, IMAGE[0, 0]) for name in ("Add", "Sub", "Mul", "Div", "Max", "Min", "PRelu")),
    case("Shrink", SPECIAL, bias=0.3, lambd=0.7),
    case("Clip", SPECIAL, np.array(0, np.float32)),
    case("Clip", SPECIAL, min=-0.5, max=0.25, opset=10),
    case("Pow", SPECIAL, floats(2)),
    case("Sum", IMAGE, IMAGE[1], IMAGE[0, 0]),
    case("Mean", IMAGE, IMAGE[1], IMAGE[0, 0]),
    case("Where", IMAGE > 0, IMAGE[0], floats(3)),
    case("BatchNormalization", IMAGE, *CHANNELS),
    case("BatchNormalization", IMAGE, *CHANNELS, epsilon=0.1, momentum=0.5, spatial=1, opset=7),
    case("MaxPool", IMAGE, kernel_shape=[2, 3], strides=[2, 2], ceil_mode=1, dilations=[2, 1], storage_order=1),
    case("MaxPool", IMAGE, kernel_shape=[2, 2], auto_pad="SAME_LOWER", opset=7),
    case("GlobalMaxPool", IMAGE),
    case("RoiAlign", IMAGE, *ROIS, output_height=2, output_width=3, opset=10),
    case("RoiAlign", IMAGE, *ROIS, output_height=2, output_width=3, sampling_ratio=2, opset=16),
    case("GridSample", IMAGE, GRID, opset=16),
    case("GridSample", IMAGE, GRID, mode="linear", padding_mode="border", opset=20),
    case("Resize", IMAGE, floats(1, 1, 1.7, 2.5), opset=10),
    case("Resize", IMAGE, floats(1, 1, 0.6, 0.8), opset=10),
    case("Resize", IMAGE, floats(1, 1, 0.6, 1.8), mode="linear", opset=10),
    case("Resize", IMAGE, floats(), floats(), np.array([2, 4, 5, 13]), mode="cubic", opset=11),
    case("Resize", IMAGE, None, floats(1.5, 0.5), axes=[2, 3], mode="linear"),
    case("Upsample", IMAGE, scales=[1.0, 1.0, 2.0, 1.5], opset=7),
    case("Upsample", IMAGE, floats(1, 1, 2, 1.5), mode="linear", opset=9),
    case("NonMaxSuppression", normal(2, 9, 4), IMAGE[:, 0], np.array([3]), floats(0.3), opset=11),
]
ROUNDED = [
    *(case(name, IMAGE) for name in ("Elu", "Selu", "Celu", "Sigmoid", "GlobalAveragePool")),
    case("Selu", IMAGE, gamma=3.0),
    case("Gelu", IMAGE, approximate="tanh", opset=20),
    case("Conv", IMAGE, FILTERS, auto_pad="SAME_LOWER", strides=[2, 2], kernel_shape=[2, 3]),
    case("Conv", IMAGE, FILTERS[:, :2], normal(8), auto_pad="VALID", group=2, opset=7),
    case("ConvTranspose", IMAGE, SPREAD, strides=[2, 2], auto_pad="SAME_UPPER"),
    case("ConvTranspose", IMAGE, SPREAD, strides=[2, 3], output_shape=[14, 27], group=2),
    case("ConvTranspose", IMAGE, SPREAD, normal(3), strides=[2, 2], output_padding=[1, 0], pads=[1, 0, 0, 1]),
    case("Gemm", IMAGE[0, 0], IMAGE[1, 0].T.copy(), normal(9), transA=1, transB=1, alpha=0.5, beta=2.0),
    case("MatMul", IMAGE, normal(9)),
    case("AveragePool", IMAGE, kernel_shape=[3, 2], strides=[2, 2], pads=[1, 0, 1, 1], count_include_pad=1),
    case("AveragePool", IMAGE, kernel_shape=[2, 2], strides=[2, 2], ceil_mode=1),
    case("Softmax", IMAGE, opset=11),
    case("Softmax", IMAGE, axis=1),
    case("LogSoftmax", IMAGE, axis=2, opset=11),
    case("LayerNormalization", IMAGE, normal(7, 9), axis=-2, epsilon=0.1),
    case("InstanceNormalization", IMAGE, *CHANNELS[:2], epsilon=0.1),
    case("ReduceMean", IMAGE, axes=[1, -1], keepdims=0, opset=13),
    case("ReduceL2", IMAGE, np.array([0, 2])),
    case("ReduceSumSquare", IMAGE, noop_with_empty_axes=1),
    case("ReduceLogSumExp", IMAGE),
]
LEFT_TO_TORCH = [
    case("Add", np.arange(3), np.arange(3)),
    case("Pow", IMAGE, np.array(2)),
    case("MatMul", *[normal(3, 3, dtype=np.float64)] * 2),
    case("ReduceSum", np.arange(3)),
    case("MaxPool", IMAGE, kernel_shape=[2, 2], outputs=["y", "indices"]),
    case("BatchNormalization", IMAGE, *CHANNELS, training_mode=1, outputs=["y", "mean", "variance"]),
    case("GridSample", normal(1, 1, 2, 2, 2), normal(1, 2, 2, 2, 3), opset=20),
    case("Resize", IMAGE, floats(1, 1, 0.6, 1.8), opset=10),
    case("Relu", IMAGE, all_kernels=False),
]


@pytest.mark.parametrize(("op_type", "inputs", "attributes"), SAME_BITS)
def test_same_bits_as_ort(device, op_type, inputs, attributes):
    actual, layer = on_triton(device, op_type, inputs, **attributes)
    assert layer == "triton"
    assert_same_bits(actual, on_ort(op_type, inputs, **attributes))


@pytest.mark.parametrize(("op_type", "inputs", "attributes"), ROUNDED)
def test_within_rounding_of_ort(device, op_type, inputs, attributes):
    actual, layer = on_triton(device, op_type, inputs, **attributes)
    expected = on_ort(op_type, inputs, **attributes)
    assert layer == "triton"
    np.testing.assert_allclose(actual, expected, rtol=0, atol=2**-21 * np.abs(expected).max(), strict=True)


@pytest.mark.parametrize(("op_type", "inputs", "attributes"), LEFT_TO_TORCH)
def test_what_no_kernel_covers_is_labelled_torch(device, op_type, inputs, attributes):
    assert on_triton(device, op_type, inputs, **attributes)[1] == "torch"


def test_the_exact_kernels_need_no_option(device):
    assert on_triton(device, "GridSample", [IMAGE, GRID], all_kernels=False)[1] == "triton"


def test_a_float16_sum_is_rounded_once(device):
    terms = [np.array([value], np.float16) for value in (2048, 1, 1)]
    assert on_triton(device, "Sum", terms)[0].tolist() == [2050]


def test_a_launcher_s_refusal_names_the_node(device):
    with pytest.raises(ProviderError, match=r"'n' \(Conv\).*x has 4 channels"):
        on_triton(device, "Conv", [IMAGE, FILTERS[:, :3]])
