"""The report on one screen, with the answer first."""

from __future__ import annotations

import sys
from collections import Counter
from collections.abc import Iterator, Sequence

from rich.console import Console
from rich.measure import Measurement
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from onnxval.report import Comparison, Divergence, NodeReport, Report
from onnxval.views.text import describe_coverage, plain

_COLOURS = {"identical": "green", "rounding": "green", "precision": "cyan", "inconclusive": "yellow"}
_STATUS_COLOURS = {"fault": "bold red", "flip": "red", "precision": "cyan", "unjudged": "yellow"}
_STATUS_ORDER = ("identical", "rounding", "precision", "inherited", "flip", "fault", "unjudged")
_PLACES = {"cpu": "ORT CPU", "torch": "torch", "triton": "Triton", "user": "your kernels", "cuda": "CUDA"}
_DRIFT_ROWS = {"overflow": "overflow", "unexplained": "opens at", "specification": "opens at"}
_FEW = 3
Row = tuple[str, str]


def print_report(report: Report, console: Console | None = None, verbose: bool = False) -> None:
    console = console or Console(highlight=False)
    unbounded = console.options.update_width(sys.maxsize)
    for comparison in report.comparisons:
        console.print(_headline(report, comparison), soft_wrap=True)
        _print_rows(console, list(_rows(comparison, report.against is not None, None if verbose else _FEW)))
        if verbose and comparison.nodes:
            # A file has no width to fit.
            table = _node_table(comparison)
            table.width = None if console.is_terminal else Measurement.get(console, unbounded, table).maximum
            console.print(table, crop=False)
        console.print()
    rows = [(label, _provider(info)) for label, info in report.providers.items() if info]
    rows += [("note", note) for note in report.notes]
    if report.exact and report.exit_code == 1 and report.verdict in ("rounding", "precision"):
        rows.append(("note", "--exact asks for the same bits, so this fails"))
    if report.strict and report.exit_code == 3 and report.verdict != "inconclusive":
        rows.append(("note", "--strict asks for every node of every sample to be judged, so this exits with 3"))
    for label, text in rows:
        console.print(Text(f"{plain(label)}: {plain(text)}", style="dim"), soft_wrap=True)


def _print_rows(console: Console, rows: list[Row]) -> None:
    """On a terminal long rows wrap under their own column; elsewhere they stay whole, for grep."""
    for label, text in rows:
        if console.is_terminal and label != "python":
            grid = Table.grid()
            grid.add_column(width=11, style="bold", no_wrap=True)
            grid.add_column(overflow="fold")
            grid.add_row(Text(label), Text(plain(text)))
            console.print(Padding(grid, (0, 0, 0, 2), expand=False))
        else:
            console.print(Text.assemble((f"  {label:<11}", "bold"), plain(text)), soft_wrap=True)


def _headline(report: Report, comparison: Comparison) -> Text:
    twin = f" ({report.against})" if report.against else ""
    sides = plain(f"{comparison.reference} vs {comparison.candidate}{twin}")
    verdict = (comparison.verdict.upper(), f"bold {_COLOURS.get(comparison.verdict, 'red')}")
    return Text.assemble((sides, "bold"), "   ", verdict, "   ", plain(comparison.summary))


def _rows(comparison: Comparison, twins: bool, limit: int | None) -> Iterator[Row]:
    def sides(text: str) -> str:
        if twins or comparison.reference == comparison.candidate:
            return text
        for role, label in (("reference", comparison.reference), ("candidate", comparison.candidate)):
            text = text.replace(f"on the {role}", f"on {label}").replace(f"on {role}", f"on {label}")
        return text

    divergent = comparison.first_divergent
    if comparison.verdict == "fault" and divergent is not None:
        yield from _fault_rows(comparison, divergent, limit)
    changes = comparison.detections.changes if comparison.detections else []
    yield from _some([(change.kind, sides(change.description)) for change in changes], limit, "changes")
    if comparison.verdict == "flip" and divergent is not None:
        told = any(change.decision and change.decision.node == divergent.node for change in changes[:limit])
        detail = "" if told else f": {sides(divergent.description)}"
        yield "decided", f"{_node(divergent)}{detail}{'' if divergent.confirmed else ' (unconfirmed)'}"
    if comparison.verdict == "drift" and divergent is not None:
        yield _DRIFT_ROWS.get(divergent.cause, "largest"), f"{_node(divergent)}: {divergent.description}"
    if comparison.origin:
        yield "cause", comparison.origin + _proof(comparison)
    if comparison.cure is not None:
        yield "cure", f"{comparison.cure.provider} {comparison.cure.description} (checked)"
        yield from (("python", line) for line in (comparison.cure.session_code or "").splitlines())
    if comparison.failure is not None:
        yield "error", comparison.failure.message
    near = [("near-flip", f"{flip.node}: {sides(flip.description)}") for flip in comparison.near_flips]
    yield from _some(near, limit and 1, "near-flips") if comparison.verdict != "fault" else ()
    if limit is None:
        yield from (("flip", f"{flip.node}: {sides(flip.description)}") for flip in comparison.flips)
    yield from _closing_rows(comparison, limit)


def _proof(comparison: Comparison) -> str:
    divergent = comparison.first_divergent
    if divergent is None or divergent.cause not in ("tf32", "amplified", "low-precision"):
        return ""
    if not divergent.confirmed:
        return " (unconfirmed)"
    by_noise = " (confirmed: noise of that size opens such a gap)" * (comparison.verdict == "drift")
    return " (confirmed with TF32 off)" if divergent.cause == "tf32" else by_noise


def _fault_rows(comparison: Comparison, divergent: Divergence, limit: int | None) -> Iterator[Row]:
    fused = f", fused as {_names(divergent.region, limit and 6)}" if len(divergent.region) > 1 else ""
    where = "in the twin" if divergent.cause == "model" else f"on {divergent.provider}"
    where += f", in {divergent.sample}" if comparison.samples.total > 1 else ""
    yield "wrong", f"{_node(divergent)} {where}{fused}"
    yield "", divergent.description
    ran_on = next((node.ran_on for node in comparison.nodes if node.name == divergent.node), None)
    causes = {
        "kernel": f"{'your' if ran_on == 'user' else 'the'} {divergent.op_type} kernel is wrong on its own inputs",
        "model": "the two models differ here, by more than casting or quantizing explains",
        "nondeterminism": "the node does not give the same result on every run",
        "optimizer": f"ORT's optimizer: {' + '.join(divergent.optimizers) or 'no single set of passes was found'}",
    }
    yield "cause", causes.get(divergent.cause, divergent.cause) + ("" if divergent.confirmed else " (unconfirmed)")
    if others := [name for name in comparison.faults if name not in divergent.region]:
        yield "also wrong", _names(_by_region(others, comparison.nodes, limit and 4), limit and 6)


def _by_region(names: list[str], nodes: list[NodeReport], limit: int | None) -> list[str]:
    """Nodes that were judged only together are named together."""
    blamed = set(names)
    regions = {node.name: node.region for node in nodes if len(node.region) > 1 and blamed.issuperset(node.region)}
    return list(dict.fromkeys(f"fused ({_names(regions[name], limit)})" if name in regions else name for name in names))


def _closing_rows(comparison: Comparison, limit: int | None) -> Iterator[Row]:
    samples = comparison.samples
    if samples.total > 1:
        changed = f" ({samples.flip_rate:.1%}): {_names(samples.changed, limit and 5)}" if samples.changed else ""
        yield "samples", f"{len(samples.changed):,} of {samples.total:,} changed{changed}; {samples.shown} shown"
    if comparison.detections is not None:
        yield "results", comparison.detections.assumed
    if comparison.nodes:
        yield "nodes", _node_counts(comparison.nodes)
    if samples.total:
        yield "judged", describe_coverage(comparison.coverage)
    yield from _some([("not judged", text) for text in comparison.not_inspected], limit, "reasons")
    yield from _some([("note", text) for text in comparison.notes], limit, "notes")


def _node(divergent: Divergence) -> str:
    return f"{divergent.node} ({divergent.op_type})" if divergent.op_type else divergent.node


def _node_counts(nodes: list[NodeReport]) -> str:
    nodes = [node for node in nodes if node.counted]
    statuses = Counter(node.status for node in nodes)
    counts = ", ".join(f"{statuses[status]:,} {status}" for status in _STATUS_ORDER if statuses[status])  # type: ignore[index]
    places = Counter(node.ran_on for node in nodes if node.ran_on != "folded")
    ran = ", ".join(f"{number:,} {_PLACES.get(place, place)}" for place, number in places.most_common())
    return f"{len(nodes):,}: {counts}" + (f"; ran on: {ran}" if ran else "")


def _names(names: Sequence[str], limit: int | None) -> str:
    more = f" and {len(names) - limit:,} more" if limit and len(names) > limit else ""
    return ", ".join(names[:limit]) + more


def _some(rows: list[Row], limit: int | None, what: str) -> list[Row]:
    if limit is None or len(rows) <= limit + 1:
        return rows
    return [*rows[:limit], ("", f"and {len(rows) - limit:,} more {what} (-v lists them)")]


def _provider(info: dict[str, str]) -> str:
    return ", ".join(value if key == "device" else f"{key} {value}" for key, value in info.items())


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
