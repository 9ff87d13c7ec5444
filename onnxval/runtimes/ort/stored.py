"""What an ORT worker is told of a model, so that only ORT reads the weights and onnx_ir need not be imported."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from onnxval.load.model import Model


@dataclass(frozen=True)
class StoredModel:
    """The fields can cross to a worker as they are. `rewritten` says that ORT cannot take the file itself."""

    path: str
    data_folder: str
    rewritten: bool
    # The bytes of the outline. That has no Constant nodes, and large weights are among its inputs.
    outline: np.ndarray
    constant_nodes: list[str]
    inputs: list[str]

    @classmethod
    def of(cls, model: Model, path: Path) -> StoredModel:
        """`path` is the model's own, or that of a copy, in which nodes are named and functions inlined."""
        from onnxval.load.model import takes_map
        from onnxval.runtimes.outline import outline

        return cls(
            str(path.absolute()),
            str(model.data_folder or path.absolute().parent),
            model.rewritten if model.path else takes_map(model.graph),
            np.frombuffer(outline(model).SerializeToString(), np.uint8),
            [node.name or "" for node in model.graph if node.op_type == "Constant"],
            [spec.name for spec in model.inputs],
        )
