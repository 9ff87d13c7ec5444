"""Every built-in model, with its inputs, by name."""

from __future__ import annotations

from onnxval_models.detector import build_detector, draw_scene
from onnxval_models.graph import Example


def build_example(name: str, seed: int = 0) -> Example:
    if name != "detector":
        raise ValueError(f"there is no built-in model called {name!r}")
    return Example(build_detector(), draw_scene(seed).inputs)
