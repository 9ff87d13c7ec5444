"""A recipe as OpenCV, Pillow, torch, the ONNX subgraph and the Triton kernel compute it."""

from __future__ import annotations

import functools
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass

import numpy as np
import onnx
from PIL import Image

from onnxval.load.images import apply_recipe
from onnxval.load.model import Model, load_model
from onnxval.load.recipe import Recipe
from onnxval.preprocess.colour import colour
from onnxval.preprocess.geometry import Geometry, spans
from onnxval.preprocess.pictures import Size
from onnxval.providers import open_provider

# From an RGB image and a size to the normalised tensor, as height × width × 3.
Compute = Callable[[np.ndarray, Size], np.ndarray]


@dataclass(frozen=True)
class Implementation:
    name: str
    compute: Compute
    antialiases: bool = False


def implementations(recipe: Recipe, antialias: bool, stack: ExitStack) -> list[Implementation]:
    """Only torch can follow `antialias` either way."""
    return [
        Implementation("OpenCV", lambda image, size: apply_recipe(image, recipe, *size).transpose(1, 2, 0)),
        Implementation("Pillow", _around(recipe, _pillow_resize), antialiases=True),
        Implementation("torch", _around(recipe, functools.partial(_torch_resize, antialias=antialias)), antialias),
        Implementation("ONNX subgraph", _on_provider(recipe, "cpu", stack)),
        Implementation("Triton kernel", _on_provider(recipe, "triton", stack)),
    ]


def _around(recipe: Recipe, resize: Compute) -> Compute:
    def compute(image: np.ndarray, size: Size) -> np.ndarray:
        down, across = spans(Geometry(recipe.resize), image.shape[:2], size)
        levels = np.full((*size, 3), recipe.pad, np.float32)
        levels[down.pixels, across.pixels] = resize(image, (int(down.length), int(across.length)))
        return colour(recipe).values(levels)

    return compute


def _pillow_resize(image: np.ndarray, size: Size) -> np.ndarray:
    return np.asarray(Image.fromarray(image).resize(size[::-1], Image.Resampling.BILINEAR))


def _torch_resize(image: np.ndarray, size: Size, antialias: bool) -> np.ndarray:
    import torch

    planes = torch.from_numpy(image).permute(2, 0, 1)[None].float()
    resized = torch.nn.functional.interpolate(planes, size, mode="bilinear", antialias=antialias)
    return resized[0].permute(1, 2, 0).numpy()


def _on_provider(recipe: Recipe, spec: str, stack: ExitStack) -> Compute:
    provider = stack.enter_context(open_provider(spec))

    def compute(image: np.ndarray, size: Size) -> np.ndarray:
        with provider.load(_recipe_model(recipe, size)) as session:
            return session.run({"images": image[None]})["y"][0].transpose(1, 2, 0)

    return compute


@functools.lru_cache(maxsize=1)
def _recipe_model(recipe: Recipe, size: Size) -> Model:
    """One call of Preprocess, for RGB images of any size."""
    from onnxval_models.functions import IR_VERSION, OPSET, attach_functions, call_nodes

    stated = {name: getattr(recipe, name) for name in ("resize", "channels", "mean", "std", "pad")}
    graph = onnx.helper.make_graph(
        call_nodes("Preprocess", ["images"], ["y"], "preprocess", size=size, divisor=1 / recipe.scale, **stated),
        "recipe",
        [onnx.helper.make_tensor_value_info("images", onnx.TensorProto.UINT8, [1, "height", "width", 3])],
        [onnx.helper.make_tensor_value_info("y", onnx.TensorProto.FLOAT, [1, 3, *size])],
    )
    model = onnx.helper.make_model(graph, ir_version=IR_VERSION, opset_imports=[onnx.helper.make_opsetid("", OPSET)])
    return load_model(attach_functions(model))
