"""The report as Markdown, short enough for a comment on a pull request."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator

from onnxval.comparison.wording import of_tally
from onnxval.report import Comparison, Report, Tally
from onnxval.views import rows
from onnxval.views.text import plain

_MOST_SAMPLES = 20
_LONGEST_CELL = 400
# What would start markup, a link, a mention or a formula. An underscore inside a word starts nothing.
_MARKUP = re.compile(r"[\\`*\[\]|~$#!]|(?<![^\W_])_|_(?![^\W_])|:(?=//|\w+:)|(?<=www)\.")
_ENTITIES = str.maketrans({"&": "&amp;", "<": "&lt;", ">": "&gt;", "@": "@&ZeroWidthSpace;"})


def render(report: Report) -> str:
    state = f"fails with exit code {report.exit_code}" if report.exit_code else "passes"
    blocks = [f"## onnxval: {_text(report.model)} {state}"]
    for comparison in report.comparisons:
        blocks += _comparison(report, comparison)
    blocks.append("\n".join(f"- {_text(label)}: {_text(text)}" for label, text in rows.run_rows(report, rows.FEW)))
    return "\n\n".join(blocks).strip() + "\n"


def _comparison(report: Report, comparison: Comparison) -> Iterator[str]:
    yield f"### {_text(rows.pair(report, comparison))}: {rows.outcome(report, comparison)}"
    yield f"**{_text(comparison.summary or comparison.verdict)}**"
    yield _table(["", ""], rows.comparison_rows(report, comparison, rows.FEW))
    if comparison.samples.total > 1 and (worst := comparison.changed_samples[:_MOST_SAMPLES]):
        total = len(comparison.changed_samples)
        yield f"<details><summary>The worst {len(worst)} of {total:,} changed samples</summary>"
        yield _table(
            ["Sample", "Detections", "Worst change"],
            (
                (each.name, of_tally(each.tally or Tally()), rows.with_side_names(each.description, report, comparison))
                for each in worst
            ),
        )
        yield "</details>"


def _table(titles: list[str], cells: Iterable[Iterable[str]]) -> str:
    lines = [titles, ["---"] * len(titles), *([_text(cell) for cell in row] for row in cells)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _text(text: str) -> str:
    """Text from a model stays text."""
    shown = plain(text)
    shown = shown if len(shown) <= _LONGEST_CELL else f"{shown[:_LONGEST_CELL]}…"
    return _MARKUP.sub(r"\\\g<0>", shown).translate(_ENTITIES)
