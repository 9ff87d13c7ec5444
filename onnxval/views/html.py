"""The report as one self-contained HTML page."""

from __future__ import annotations

import base64
import dataclasses
import functools
import hashlib
from collections import Counter
from importlib.resources import files
from typing import Any, get_args

import jinja2
from markupsafe import Markup

from onnxval.comparison.wording import percent
from onnxval.report import Comparison, NodeReport, Report, Status, Verdict
from onnxval.views import data_set, rows
from onnxval.views.page.chart import error_chart
from onnxval.views.page.figures import heat_figure, scene
from onnxval.views.page.gallery import gallery, margin_chart
from onnxval.views.page.wording import CAUSES, STATUSES, VERDICTS, box_text, distinct, meaning, number, visible
from onnxval.views.text import describe_coverage

_PAGE = "onnxval.views.page"


def render(report: Report) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(_PAGE, "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: visible(value) if type(value) is str else value,
    )
    environment.filters.update(number=number, box=box_text, grouped="{:,}".format, percent=percent, node_row=_node_row)
    environment.globals.update(
        error_chart=error_chart,
        heat_figure=heat_figure,
        scene=scene,
        gallery=gallery,
        margin_chart=margin_chart,
        data_set=data_set,
        outcome=functools.partial(rows.outcome, report),
        distinct=distinct,
        meaning=meaning,
        status_counts=_status_counts,
        CAUSES=CAUSES,
        describe_coverage=describe_coverage,
        STATUSES=STATUSES,
        VERDICTS=VERDICTS,
    )
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    style, *scripts = ((files(_PAGE) / name).read_text("utf-8") for name in ("page.css", "page.js", "gallery.js"))
    script = "\n".join(scripts)
    worst_first = sorted(report.comparisons, key=lambda each: (each.accepted, -get_args(Verdict).index(each.verdict)))
    return environment.get_template("page.jinja").render(
        report=report,
        comparisons=[_twin_named(comparison) if report.against else comparison for comparison in worst_first],
        style=Markup(style),
        script=Markup(script),
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )


def _twin_named(comparison: Comparison) -> Comparison:
    """Both models often run on one provider, whose label alone would not tell the sides apart."""
    return dataclasses.replace(comparison, candidate=f"the second model on {comparison.candidate}")


def _status_counts(comparison: Comparison) -> list[tuple[str, int]]:
    counts = Counter(node.status for node in comparison.nodes)
    return [(status, counts[status]) for status in reversed(get_args(Status)) if counts[status]]


def _node_row(node: NodeReport) -> list[Any]:
    """The table's columns after the first, as text, and then the node's details."""
    accumulated = node.accumulated if node.accumulated and not node.accumulated.mismatch else None
    figures = [
        *(own.allowance_used if own else None for own in (node.own, node.reference_own)),
        *((accumulated.relative_l2, accumulated.max_abs) if accumulated else (None, None)),
    ]
    texts = [visible(text) for text in (node.name, node.op_type, node.ran_on)]
    return [*texts, node.status, *map(number, figures), [visible(line) for line in _details(node)]]


def _details(node: NodeReport) -> list[str]:
    lines = [node.note] if node.note else []
    if len(node.region) > 1:
        shown = ", ".join(node.region[:8]) + (", …" if len(node.region) > 8 else "")
        lines.append(f"Judged as one fused region of {len(node.region)} nodes: {shown}")
    measured = [(f"Own error on {own.provider}", own.difference, own) for own in (node.own, node.reference_own) if own]
    for title, difference, own in [*measured, ("Accumulated", node.accumulated, None)]:
        if difference is None:
            continue
        facts = [difference.mismatch] if difference.mismatch else []
        if own and own.outside:
            facts.append(f"{own.outside:,} of {difference.elements:,} elements outside the allowance")
        if difference.worst_index is not None and (difference.differing or (own and own.outside)):
            expected, actual = distinct(difference.expected, difference.actual)
            facts.append(f"{actual} against {expected} at {difference.worst_index}")
            facts += [f"allowance {number(own.allowance)}"] if own else []
        if difference.nan_mismatches or difference.inf_mismatches:
            facts.append(f"{difference.nan_mismatches:,} NaN and {difference.inf_mismatches:,} infinite on one side")
        facts += [text for text in (own.precision, own.note) if text] if own else []
        if facts:
            lines.append(f"{title}, in {difference.tensor}: {'; '.join(facts)}")
    return lines
