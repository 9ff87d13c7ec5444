"""A repair on the terminal."""

from __future__ import annotations

from collections.abc import Iterator

from rich.console import Console
from rich.text import Text

from onnxval.comparison.wording import count
from onnxval.repairs.result import Check, Figures, Repair
from onnxval.views.data_set import describe_gate
from onnxval.views.rows import FEW, Row
from onnxval.views.terminal import print_line, print_row
from onnxval.views.text import plain

_SIZES = ((1e9, "GB"), (1e6, "MB"), (1e3, "kB"))
_WHICH_SAMPLES = {"searched": " that the search used", "held out": " that it did not use"}


def print_repair(repair: Repair, console: Console | None = None, verbose: bool = False) -> None:
    console = console or Console(highlight=False)
    answer = ("REPAIRED" if repair.kept else "CONVERTED" if repair.against is None else "HOLDS", "bold green")
    answer = answer if repair.output else ("NOTHING WRITTEN", "bold red")
    title = plain(repair.output or f"{repair.model} in {repair.format}"), "bold"
    print_line(console, Text.assemble(title, "   ", answer, "   ", plain(repair.summary)))
    for label, text in _rows(repair, verbose):
        print_row(console, label, plain(text))


def _rows(repair: Repair, verbose: bool) -> Iterator[Row]:
    for place, (name, reason) in enumerate(repair.reasons.items()):
        yield (
            "" if place else "kept",
            f"{name} ({reason.op_type}): {reason.damage or reason.without or 'not tried alone'}",
        )
        if reason.damage and reason.without and (verbose or len(repair.kept) <= FEW):
            yield "", f"  in {repair.format}: {reason.without}"
    is_plain = repair.searched is not None and not repair.kept
    yield from _check_rows("before", None if is_plain else repair.plain, with_gates=False)
    yield from _check_rows("searched", repair.searched)
    yield from _check_rows("held out", repair.held_out)
    if repair.searched is not None and repair.held_out is None:
        yield "held out", "nothing: there is only one sample, so the model may fail on any other"
    labels = {"float32": "float32", "plain": repair.format} | ({} if is_plain else {"repaired": "repaired"})
    yield from ((label, _describe(repair.figures[name])) for name, label in labels.items() if name in repair.figures)
    if repair.kept:
        yield "python", ", ".join(f"{key}={value!r}" for key, value in repair.tool_options.items())
    proof = "; converting any one kept node breaks the results" * (repair.minimal and bool(repair.kept))
    sides = f"{', '.join(repair.providers[1:])} against {repair.providers[0]}"
    yield "search", f"{count(repair.trials, 'trial')} in {repair.seconds:.1f} s, on {sides}{proof}"
    yield from (("note", note) for note in repair.notes)


def _check_rows(label: str, check: Check | None, with_gates: bool = True) -> Iterator[Row]:
    if check is not None:
        samples = count(len(check.samples), "sample")
        summary = check.summary.removeprefix(f"the results hold in all {samples}").lstrip(":;, ") or check.summary
        yield label, f"{'holds' if check.holds else 'FAILS'} on {samples}{_WHICH_SAMPLES.get(label, '')}: {summary}"
        yield from (("", describe_gate(gate)) for gate in check.gates if with_gates or not gate.holds)


def _describe(figures: Figures) -> str:
    size = next((f"{figures.bytes / unit:.3g} {name}" for unit, name in _SIZES if figures.bytes >= unit), None)
    times = ", ".join(f"{time:,.{1 if time >= 1 else 2}f} ms on {on}" for on, time in figures.milliseconds.items())
    return f"{size or count(figures.bytes, 'byte')}, {times or 'does not run'}"
