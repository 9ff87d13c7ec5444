"""Running the Python files that a user names: kernels, data loaders and detection readers."""

from __future__ import annotations

import hashlib
import importlib.machinery
import importlib.util
import os
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

from onnxval.errors import InputError

_PREFIX = "onnxval_user_"


def has_run_any() -> bool:
    return any(name.startswith(_PREFIX) for name in sys.modules)


def load_module(path: str | os.PathLike[str]) -> ModuleType:
    """Run the file as a module. It may import the files beside it."""
    file = Path(path).absolute()
    if not file.is_file():
        raise InputError(f"cannot read {path}: there is no such file")
    # A name of its own, so that a file called `onnx.py` or `kernels.py` hides no other module.
    name = f"{_PREFIX}{hashlib.sha256(os.fsencode(file)).hexdigest()[:12]}"
    loader = importlib.machinery.SourceFileLoader(name, str(file))
    module = importlib.util.module_from_spec(importlib.machinery.ModuleSpec(name, loader, origin=str(file)))
    module.__file__ = str(file)
    sys.modules[name] = module
    if str(file.parent) not in sys.path:
        sys.path.append(str(file.parent))
    try:
        # Compiled afresh: cached bytecode misses an edit made within the same second.
        exec(loader.source_to_code(file.read_bytes(), str(file)), module.__dict__)
    except (Exception, SystemExit) as error:
        del sys.modules[name]
        raise InputError(f"cannot load {describe_failure(error, file)}") from error
    return module


def load_function(spec: str | os.PathLike[str], default: str | None = None) -> Callable[..., Any]:
    """The function that `file.py:function` names; `default` where only the file is given."""
    text = os.fspath(spec)
    path, _, name = text.rpartition(":")
    if not path or not name.isidentifier():
        if default is None:
            raise InputError(f"{text!r} names no function: write FILE.py:FUNCTION")
        path, name = text, default
    function = getattr(load_module(path), name, None)
    if not callable(function):
        raise InputError(f"{path} defines no function called {name!r}")
    return function  # type: ignore[no-any-return]


def describe_failure(error: BaseException, file: str | os.PathLike[str]) -> str:
    """`FILE, line N: TypeError: message`, with the last line of that file that ran."""
    target = str(Path(file).absolute())
    lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == target]
    message = str(error)
    if isinstance(error, SyntaxError) and error.filename == target:
        lines, message = [error.lineno], error.msg
    place = f"{file}, line {lines[-1]}" if lines else str(file)
    return f"{place}: {type(error).__name__}: {message}"
