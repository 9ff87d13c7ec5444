"""Convolution and pooling over random geometry, against ONNX Runtime."""

import numpy as np
import pytest
from ops.semantics.nodes import assert_like_ort, pick

from graphs import normal


def random_window(rng, dilated=True):
    """Spatial lengths, and attributes under which the window fits."""
    rank = pick(rng, 1, 2, 2, 3)
    kernel = rng.integers(1, 5, rank)
    attributes = {"kernel_shape": kernel.tolist(), "strides": rng.integers(1, 4, rank).tolist()}
    auto_pad = pick(rng, "NOTSET", "NOTSET", "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER")
    if auto_pad == "NOTSET":
        attributes["pads"] = rng.integers(0, np.tile(kernel, 2)).tolist()
    else:
        attributes["auto_pad"] = auto_pad
    if auto_pad.startswith("SAME"):
        attributes["strides"] = np.minimum(attributes["strides"], kernel).tolist()
    elif dilated:
        attributes["dilations"] = rng.integers(1, 3, rank).tolist()
    return rng.integers(7, 12, rank).tolist(), attributes


def test_conv(device):
    rng = np.random.default_rng(0)
    for _ in range(80):
        lengths, attributes = random_window(rng)
        group, inputs, outputs = rng.integers(1, 4, 3).tolist()
        x, w = normal(2, group * inputs, *lengths), normal(group * outputs, inputs, *attributes["kernel_shape"], seed=1)
        assert_like_ort(device, "Conv", x, w, pick(rng, None, normal(len(w))), group=group, **attributes)


@pytest.mark.parametrize(("channels", "group"), [(40, 1), (40, 40)])
def test_conv_across_bands(device, channels, group):
    x, w = normal(1, channels, 70, 90), normal(40, channels // group, 3, 3, seed=1)
    assert_like_ort(device, "Conv", x, w, group=group, pads=[1, 1, 1, 1])


def test_conv_transpose(device):
    rng = np.random.default_rng(1)
    for _ in range(120):
        lengths, attributes = random_window(rng)
        group, inputs, outputs = rng.integers(1, 3, 3).tolist()
        strides, kernel = np.array(attributes["strides"]), np.array(attributes["kernel_shape"])
        if "pads" in attributes and rng.random() < 0.3:
            del attributes["pads"]
            reach = (np.array(lengths) - 1) * strides + (kernel - 1) * attributes["dilations"] + 1
            attributes["output_shape"] = (reach + rng.integers(-3, strides) * (kernel > 2)).tolist()
        elif "SAME" not in attributes.get("auto_pad", ""):
            attributes["output_padding"] = rng.integers(0, strides).tolist()
        x, w = normal(2, group * inputs, *lengths), normal(group * inputs, outputs, *kernel, seed=1)
        assert_like_ort(device, "ConvTranspose", x, w, normal(group * outputs), group=group, **attributes)


@pytest.mark.parametrize(
    ("op_type", "opset"), [("MaxPool", 12), ("AveragePool", 11), ("AveragePool", 19), ("LpPool", 18)]
)
def test_pooling(device, op_type, opset):
    rng = np.random.default_rng(2)
    for _ in range(120):
        lengths, attributes = random_window(rng, dilated=opset != 11)
        attributes["ceil_mode"] = pick(rng, 0, 1)
        if op_type == "AveragePool":
            attributes["count_include_pad"] = pick(rng, 0, 1)
        elif op_type == "MaxPool":
            attributes |= {"outputs": pick(rng, 1, 2), "storage_order": pick(rng, 0, 1)}
        assert_like_ort(device, op_type, normal(2, 2, *lengths).round(1), opset=opset, **attributes)
