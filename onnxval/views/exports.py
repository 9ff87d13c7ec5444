"""The rows on modules that were exported wrongly."""

from __future__ import annotations

from collections.abc import Iterator

from onnxval.comparison.wording import count, of_module, some
from onnxval.report import Comparison


def module_rows(comparison: Comparison, limit: int | None) -> Iterator[tuple[str, str]]:
    """With a `limit`, only the first two are told in full."""
    modules, divergent = comparison.wrong_modules, comparison.first_divergent
    sample = f", in {divergent.sample}" if divergent is not None and comparison.samples.total > 1 else ""
    told = modules[: limit and 2]
    for module in told:
        line = f" at {module.line}" if module.line else ""
        folded = f", together with {some(module.folded_with)}" if module.folded_with else ""
        yield "wrong", f"{of_module(module.name)} ({module.class_name}){line}{folded}{sample}"
        nodes = some(module.nodes, limit or len(module.nodes))
        yield "", f"exported as {count(len(module.nodes), 'node')}: {nodes}" if nodes else "it left no node in the file"
        yield "", module.description
        yield "why", module.advice or "the export: the file computes something else here, whichever runtime runs it"
    if rest := [module.name or of_module("") for module in modules[len(told) :]]:
        yield "also wrong", f"{count(len(rest), 'more module')} (-v tells of each): {some(rest, 4)}"
