"""A reduction on the terminal."""

from __future__ import annotations

import shlex
from collections.abc import Iterator

from rich.console import Console
from rich.text import Text

from onnxval.reduction.result import Reduction
from onnxval.views.text import fold, plain

_MOST_NAMED = 6
_CAUSES = {"kernel": "a wrong kernel", "optimizer": "the optimizer", "model": "the two models differ"}


def print_reduction(reduction: Reduction, console: Console | None = None) -> None:
    console = console or Console(highlight=False)
    kept = f"{len(reduction.nodes):,} of {reduction.original_nodes:,} nodes"
    headline = Text.assemble((plain(reduction.folder), "bold"), "   ", ("REDUCED", "bold green"), f"   to {kept}")
    console.print(headline, soft_wrap=True)
    for label, text in _rows(reduction):
        line = f"  {label:<9}{plain(text)}"
        row = Text(line if label in ("run", "judge") else fold(line, 11))
        row.stylize("bold", 0, 11)
        console.print(row, soft_wrap=True)


def _rows(reduction: Reduction) -> Iterator[tuple[str, str]]:
    found = reduction.divergence
    where = "in the second model" if found.cause == "model" else f"on {found.provider}"
    passes = f" ({' + '.join(found.optimizers)})" if found.optimizers else ""
    yield "node", f"{found.node} ({found.op_type}) {where}"
    yield "cause", f"{_CAUSES.get(found.cause, found.cause)}{passes}"
    if len(reduction.nodes) > 1:
        yield "kept", _some([f"{name} ({op_type})" for name, op_type in reduction.nodes.items()], ", ")
    if shrunk := [
        f"{name} {before} to {after}" for name, (before, after) in reduction.shapes.items() if before != after
    ]:
        yield "shrunk", _some(shrunk, "; ")
    needs = ", ".join(["onnxruntime", "numpy", *reduction.needs])
    script = shlex.quote(str(reduction.folder / "reproduce.py"))
    yield "run", f"python {script}   (exits 1 while it reproduces; needs {needs})"
    if reduction.command is not None:
        yield "judge", f"cd {shlex.quote(str(reduction.folder))} && {reduction.command}"
    yield from (("note", note) for note in reduction.notes)
    yield "note", "the folder holds real values of these nodes' inputs and weights"


def _some(items: list[str], separator: str) -> str:
    more = f" and {len(items) - _MOST_NAMED} more" if len(items) > _MOST_NAMED else ""
    return separator.join(items[:_MOST_NAMED]) + more
