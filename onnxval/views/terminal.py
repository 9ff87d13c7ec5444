"""The report on one screen, with the answer first."""

from __future__ import annotations

import sys

from rich.console import Console
from rich.measure import Measurement
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from onnxval.report import Comparison, Report
from onnxval.views import rows
from onnxval.views.text import LONGEST_LINE, fold, fold_code, plain

_COLOURS = {"identical": "green", "rounding": "green", "precision": "cyan", "inconclusive": "yellow"}
_STATUS_COLOURS = {"fault": "bold red", "flip": "red", "precision": "cyan", "unjudged": "yellow"}
_LABEL_WIDTH = 11
_TABLE_LEGEND = """
max abs, rel L2, ULPs: how far apart the two sides' outputs are, with the error of earlier nodes included
own/limit: the node's own error against float64, as a share of what rounding allows; over 1 is wrong
inherited: the node is right, but an earlier one had changed its inputs"""


def print_report(report: Report, console: Console | None = None, verbose: bool = False) -> None:
    console, limit = console or Console(highlight=False), None if verbose else rows.FEW
    unbounded = console.options.update_width(sys.maxsize)
    for comparison in report.comparisons:
        print_line(console, _headline(report, comparison))
        for label, text in rows.comparison_rows(report, comparison, limit):
            print_row(console, label, plain(text))
        if verbose and comparison.nodes:
            # A file has no width to fit.
            table = _node_table(comparison)
            table.width = None if console.is_terminal else Measurement.get(console, unbounded, table).maximum
            console.print(Text(_TABLE_LEGEND, style="dim"), soft_wrap=True)
            console.print(table, crop=False)
        console.print()
    for label, text in rows.run_rows(report, limit):
        print_line(console, Text(f"{plain(label)}: {plain(text)}" if label else text, style="dim"))


def print_row(console: Console, label: str, text: str) -> None:
    """On a terminal a long row wraps under its own column. Code is broken only where it can still be copied."""
    head = f"  {label:<{_LABEL_WIDTH}}", "bold"
    if label in ("python", "run"):
        console.print(Text.assemble(head, fold_code(text, len(head[0]), is_shell=label == "run")), soft_wrap=True)
    elif console.is_terminal:
        grid = Table.grid()
        grid.add_column(width=_LABEL_WIDTH, style="bold", no_wrap=True)
        grid.add_column(overflow="fold")
        grid.add_row(Text(label), Text(text))
        console.print(Padding(grid, (0, 0, 0, 2), expand=False))
    else:
        print_line(console, Text.assemble(head, text))


def print_line(console: Console, line: Text) -> None:
    if console.is_terminal or len(line) <= LONGEST_LINE:
        console.print(line, soft_wrap=True)
    else:
        console.print(Text(fold(line.plain, 2 + _LABEL_WIDTH)), soft_wrap=True)


def _headline(report: Report, comparison: Comparison) -> Text:
    colour = (
        "green"
        if comparison.accepted and not report.exit_code_of(comparison)
        else _COLOURS.get(comparison.verdict, "red")
    )
    verdict = rows.outcome(report, comparison), f"bold {colour}"
    return Text.assemble(
        (plain(rows.pair(report, comparison)), "bold"), "   ", verdict, "   ", plain(comparison.summary)
    )


def _node_table(comparison: Comparison) -> Table:
    table = Table(box=None, pad_edge=False, padding=(0, 1))
    for title in ("node", "operator"):
        table.add_column(title, overflow="fold")
    for title in ("ran on", "status"):
        table.add_column(title, no_wrap=True)
    for title in ("max abs", "rel L2", "ULPs", "own/limit"):
        table.add_column(title, justify="right", no_wrap=True)
    for node in comparison.nodes:
        found = node.accumulated
        figures = (
            ["", "", ""] if found is None else [f"{x:.2g}" for x in (found.max_abs, found.relative_l2, found.max_ulps)]
        )
        if found is not None and found.mismatch:
            figures = ["shape", "", ""]
        used = [own.allowance_used for own in (node.own, node.reference_own) if own]
        names = (Text(plain(text)) for text in (node.name, node.op_type, node.ran_on))
        status = Text(node.status, style=_STATUS_COLOURS.get(node.status, ""))
        table.add_row(*names, status, *figures, f"{max(used):.2g}" if used else "")
    return table
