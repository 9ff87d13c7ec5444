"""The module that a node came from, where the exporter left that in the file."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterable

import onnx_ir as ir

_DYNAMO_SCOPES = "pkg.torch.onnx.name_scopes"


class Scopes:
    """The exported module may have been a wrapper around the user's, so a path may have more parts in front."""

    def __init__(self, graph: ir.Graph, modules: Iterable[str]):
        known = set(modules)
        paths = {node: path for node in graph if (path := _path_of(node)) is not None}
        distinct = set(paths.values())
        depth = max(
            range(3), key=lambda depth: sum(_resolve(path[depth:], known) not in (None, "") for path in distinct)
        )
        resolved = {path: _resolve(path[depth:], known) for path in distinct}
        # Names that fit few of the modules are another model's.
        are_trusted = 2 * sum(name is not None for name in resolved.values()) > len(resolved)
        self._names = {node: resolved[path] for node, path in paths.items()} if are_trusted else {}

    def of(self, node: ir.Node | None) -> str | None:
        return None if node is None else self._names.get(node)


def _path_of(node: ir.Node) -> tuple[str, ...] | None:
    if text := node.metadata_props.get(_DYNAMO_SCOPES):
        try:
            # The last is the operation itself.
            return tuple(filter(None, ast.literal_eval(text)[-2].split(".")))
        except (ValueError, SyntaxError, TypeError, IndexError, KeyError, AttributeError, RecursionError):
            return None
    if not (node.name or "").startswith("/"):
        return None
    # TorchScript writes `/layer1/layer1.0/conv1/Conv`: a numbered child repeats its container's name.
    path: list[str] = []
    for scope in (node.name or "").split("/")[1:-1]:
        parts = scope.split(".")
        repeated = len(parts) - 1
        is_repeat = repeated and [_first_call(each) for each in path[-repeated:]] == parts[:-1]
        path += parts[-1:] if is_repeat else parts
    return tuple(path)


def _resolve(path: tuple[str, ...], known: set[str]) -> str | None:
    name = ""
    for part in path:
        choices = (f"{name}.{each}".lstrip(".") for each in (part, _first_call(part)))
        if (name := next((each for each in choices if each in known), "")) == "":
            return None
    return name


def _first_call(part: str) -> str:
    """TorchScript calls the second call of `relu` `relu_1`."""
    return re.sub(r"_\d+$", "", part)
