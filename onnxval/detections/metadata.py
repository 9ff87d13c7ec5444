"""What an exporter wrote about a model's outputs. Simplifiers and quantizers may drop it, and edits outdate it."""

from __future__ import annotations

import ast
import re
from dataclasses import dataclass, field
from typing import Any

from onnxval.load.model import Model

TASKS = "detect", "segment", "pose", "obb"
_NAME_KEYS = "names", "class_names", "classes", "labels", "id2label", "character"
_LONGEST_NAME = 60


@dataclass(frozen=True)
class Metadata:
    # Each class's name by its number.
    names: dict[int, str] = field(default_factory=dict)
    # The rest are Ultralytics' entries. Its tasks include "classify".
    task: str | None = None
    end_to_end: bool = False
    is_rt_detr: bool = False
    # How many numbers a keypoint has: x, y and perhaps a score.
    keypoint_size: int | None = None

    @classmethod
    def of(cls, model: Model) -> Metadata:
        entries = model.onnx.metadata_props
        keypoints = _literal(entries.get("kpt_shape", ""))
        maker = entries.get("head", entries.get("description", ""))
        return cls(
            names=next(filter(None, (_names(entries.get(key, "")) for key in _NAME_KEYS)), {}),
            task=entries["task"] if entries.get("task") in (*TASKS, "classify") else None,
            end_to_end=entries.get("end2end", "").lower() == "true",
            is_rt_detr=re.search("rt-?detr", maker, re.IGNORECASE) is not None,
            keypoint_size=keypoints[1]
            if isinstance(keypoints, list | tuple) and [*keypoints[1:]] in ([2], [3])
            else None,
        )

    def names_of(self, classes: int | None) -> dict[int, str]:
        """The names worth showing: none if they are for another number of classes, and none that is its own number."""
        if classes is not None and classes != len(self.names):
            return {}
        return {label: name for label, name in self.names.items() if name not in ("", str(label))}


def _literal(text: str) -> Any:
    """None for text that is no Python or JSON literal."""
    try:
        return ast.literal_eval(text)
    except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
        return None


def _names(text: str) -> dict[int, str]:
    """From a dict, a list, or one name on each line."""
    listed = text.strip().splitlines() if "\n" in text.strip() and text.lstrip()[0] not in "[{" else _literal(text)
    if isinstance(listed, list | tuple):
        listed = dict(enumerate(listed))
    if not isinstance(listed, dict) or not all(str(label).isdecimal() for label in listed):
        return {}
    return {int(label): _printable(str(name)) for label, name in listed.items()}


def _printable(name: str) -> str:
    return "".join(letter if letter.isprintable() else " " for letter in name[:_LONGEST_NAME]).strip()
