"""The `onnxval repair` command that goes with a comparison."""

from __future__ import annotations

import os
import shlex
from pathlib import Path

from onnxval.pipeline.request import Request

_SHARED = """
    against inputs preprocess data_loader_script iterations input_shapes val_range providers detections score_threshold
    iou_threshold atol rtol max_changed box_iou min_recall min_cosine labels max_map_drop
"""


def repair_command(request: Request) -> str:
    """What was given as a Python object has its option's name in capitals."""

    def word(value: object, name: str) -> str:
        if isinstance(value, os.PathLike | str):
            return f"./{value}" if os.fspath(value).startswith("-") else str(os.fspath(value))
        return str(value) if isinstance(value, int | float) else name.upper()

    words = ["onnxval", "repair", word(request.model, "model")]
    for name in _SHARED.split():
        given = getattr(request, name)
        is_texts = isinstance(given, list | tuple) and name != "inputs"
        values = [",".join(map(str, given))] if is_texts and name == "providers" else given if is_texts else [given]
        for value in (value for value in values if value is not None):
            words += [f"--{name.replace('_', '-')}", word(value, name)]
    stem = Path(request.against).stem if isinstance(request.against, os.PathLike | str) else "twin"
    return shlex.join([*words, "-o", f"{stem}_repaired.onnx".lstrip("-")])
