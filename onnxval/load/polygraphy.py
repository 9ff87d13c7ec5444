"""The JSON that Polygraphy writes for `--save-inputs` and `--save-outputs`, as one file or as a folder."""

from __future__ import annotations

import base64
import io
import json
from pathlib import Path
from typing import Any, TypeAlias

from numpy.typing import NDArray

from onnxval.errors import InputError
from onnxval.load.folders import files_in, read_whole
from onnxval.load.numpy_files import read_npy

# One iteration's arrays by name, still encoded.
Iteration: TypeAlias = dict[str, Any]


def iteration_files(folder: Path) -> list[Path]:
    return [path for path in files_in(folder, (".json",)) if path.stem.isdigit()]


def saved_inputs(path: Path) -> list[Iteration]:
    document = _read_json(path)
    if _is_results(document):
        raise InputError(f"{path} holds Polygraphy's outputs, not its inputs: use it as the provider recorded:{path}")
    iterations = document if isinstance(document, list) else [document]
    if not all(isinstance(iteration, dict) for iteration in iterations):
        raise InputError(f"{path} was not written by Polygraphy's --save-inputs")
    return iterations


def saved_outputs(path: Path) -> list[tuple[str, list[Iteration]]]:
    """Each runner's name and iterations."""
    document = _read_json(path)
    refusal = f"{path} was not written by Polygraphy's --save-outputs"
    if not _is_results(document):
        raise InputError(refusal)
    try:
        return [(str(name), [dict(result["outputs"]) for result in results]) for name, results in document["lst"]]
    except (KeyError, TypeError, ValueError) as error:
        raise InputError(refusal) from error


def decode(iteration: Iteration, name: str, path: Path) -> NDArray[Any]:
    label = f"{name!r} in {path}"
    encoded = iteration[name]
    if isinstance(encoded, dict):
        encoded = encoded.get("values", encoded)
    if isinstance(encoded, dict) and "tensor" in encoded:
        raise InputError(f"{label} is a pickled PyTorch tensor, which is never loaded: save NumPy arrays instead")
    try:
        content = base64.b64decode(encoded["array"], validate=True)
    except (KeyError, TypeError, ValueError) as error:
        raise InputError(f"{label} is not an array as Polygraphy saves them") from error
    return read_npy(io.BytesIO(content), label)


def _is_results(document: Any) -> bool:
    return isinstance(document, dict) and document.get("polygraphy_class") == "RunResults"


def _read_json(path: Path) -> Any:
    try:
        return json.loads(read_whole(path))
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is cut off or is not JSON: save it again") from error
