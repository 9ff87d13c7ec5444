"""Runs one operator on plain ONNX Runtime CPU and through a launcher, for comparing the two."""

import numpy as np
import onnx
import onnxruntime
import torch


def on_ort(op_type, inputs, opset=19, **attributes):
    feeds = {f"x{i}": value for i, value in enumerate(inputs) if value is not None}
    names = ["" if value is None else f"x{i}" for i, value in enumerate(inputs)]
    graph = onnx.helper.make_graph(
        [onnx.helper.make_node(op_type, names, ["y"], **attributes)],
        op_type,
        [
            onnx.helper.make_tensor_value_info(name, onnx.helper.np_dtype_to_tensor_dtype(value.dtype), value.shape)
            for name, value in feeds.items()
        ],
        [onnx.helper.make_empty_tensor_value_info("y")],
    )
    model = onnx.helper.make_model(graph, ir_version=10, opset_imports=[onnx.helper.make_opsetid("", opset)])
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(model.SerializeToString(), options, providers=["CPUExecutionProvider"])
    return session.run(None, feeds)[0]


def int8_products_saturate():
    """True on an x86 CPU without VNNI."""
    product = on_ort("MatMulInteger", [np.full((8, 64), 255, np.uint8), np.full((64, 16), 127, np.int8)])
    return bool((product != 64 * 255 * 127).any())


def launch(launcher, inputs, device, **attributes):
    tensors = [None if value is None else torch.from_numpy(value).to(device) for value in inputs]
    return launcher(*tensors, **attributes).cpu().numpy()


def assert_same_bits(actual, expected):
    """Tells −0 from +0, but not one NaN from another."""
    np.testing.assert_array_equal(actual, expected, strict=True)
    numbers = ~np.isnan(expected)
    np.testing.assert_array_equal(np.signbit(actual[numbers]), np.signbit(expected[numbers]))


def with_specials(x):
    """A copy with infinities, a NaN, a negative zero and subnormals strewn in."""
    x = x.copy()
    specials = [np.inf, -np.inf, np.nan, -0.0, 1e-40, -3e-39]
    x.flat[np.random.default_rng(0).choice(x.size, len(specials), replace=False)] = specials
    return x


def floats(*values):
    return np.array(values, np.float32)


def uniform(low, high, *shape, seed=0):
    return np.random.default_rng(seed).uniform(low, high, shape).astype(np.float32)
