"""The faulty twin that the benchmarks search for."""

from collections.abc import Callable
from pathlib import Path

import onnx


def plant(source: Path, destination: Path, error: float, position: Callable[[int], int]) -> str:
    """Add `error` to one weight of the middle Conv, and return that node's name. `position` gets their number."""
    model = onnx.load(source)
    convolutions = [node for node in model.graph.node if node.op_type == "Conv"]
    node = convolutions[len(convolutions) // 2]
    tensor = next(tensor for tensor in model.graph.initializer if tensor.name == node.input[1])
    weights = onnx.numpy_helper.to_array(tensor).copy()
    weights.flat[position(weights.size)] += error
    tensor.CopyFrom(onnx.numpy_helper.from_array(weights, tensor.name))
    onnx.save(model, destination)
    return str(node.name)
