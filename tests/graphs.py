"""Small models for tests, written in ONNX's text format."""

import numpy as np
import onnx


def parse(text, opset=18, **weights):
    """Build a model from `(float[N] x) => (float[N] y) { y = Relu(x) }`; keyword arguments become initializers."""
    header = f'<ir_version: 10, opset_import: ["": {opset}, "com.microsoft": 1, "local": 1]>'
    model = onnx.parser.parse_model(f"{header} test {text}")
    for name, array in weights.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(array), name))
    return model


def normal(*shape, seed=0, dtype=np.float32):
    return np.random.default_rng(seed).standard_normal(shape).astype(dtype)
