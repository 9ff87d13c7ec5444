"""The preprocessing subgraph, in standard operators: from a uint8 NHWC image to a normalised NCHW tensor."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from onnx import TensorProto

from onnxval_models.graph import Example, GraphBuilder, floats, ints

Size = tuple[int, int]

IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)
PAD_LEVEL = 114.0


def add_preprocessing(
    graph: GraphBuilder,
    image: str,
    source: Size,
    target: Size,
    *,
    letterbox: bool = False,
    swap_channels: bool = False,
    mean: Sequence[float] = IMAGENET_MEAN,
    std: Sequence[float] = IMAGENET_STD,
) -> str:
    """Add the subgraph and return its output. Sizes are height and width; padding is normalised like the content."""
    x = graph.add("Transpose", "to_nchw", image, perm=[0, 3, 1, 2])
    x = graph.add("Cast", "to_float", x, to=TensorProto.FLOAT)
    if swap_channels:
        x = graph.add("Gather", "swap_channels", x, ints([2, 1, 0]), axis=1)
    content = _fit(source, target) if letterbox else target
    x = graph.add("Resize", "resize", x, None, None, ints([1, 3, *content]), mode="linear")
    if letterbox:
        spare = np.subtract(target, content)
        x = graph.add("Pad", "pad", x, ints([0, 0, *spare // 2, 0, 0, *spare - spare // 2]), floats(PAD_LEVEL))
    x = graph.add("Div", "to_unit_range", x, floats(255))
    x = graph.add("Sub", "subtract_mean", x, floats(mean).reshape(3, 1, 1))
    return graph.add("Div", "divide_by_std", x, floats(std).reshape(3, 1, 1))


def build_preprocessing(image: np.ndarray, target: Size, *, letterbox: bool, swap_channels: bool = False) -> Example:
    """The subgraph as a model of its own, for one uint8 image of shape [1, height, width, 3]."""
    graph = GraphBuilder("letterbox" if letterbox else "stretch")
    source = (image.shape[1], image.shape[2])
    name = graph.input("image", np.uint8, image.shape)
    output = add_preprocessing(graph, name, source, target, letterbox=letterbox, swap_channels=swap_channels)
    graph.output(output, np.float32, [1, 3, *target])
    return Example(graph.model(), {name: image})


def _fit(source: Size, target: Size) -> Size:
    scale = min(target[0] / source[0], target[1] / source[1])
    return max(1, round(source[0] * scale)), max(1, round(source[1] * scale))
