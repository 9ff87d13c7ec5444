"""The gallery's data, which its script draws a page at a time, and the geometry of the chart of margins."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

from onnxval.report import Change, ChangedSample, Comparison, Detection, MarginBin
from onnxval.views.data_set import class_name, describe_sample
from onnxval.views.page.chart import LEFT, RIGHT
from onnxval.views.page.figures import rectangle_of
from onnxval.views.page.wording import number, visible

_TOP, _BOTTOM = 18, 150
# A few bins would otherwise be drawn as walls.
_WIDEST_BAR = 110
KINDS = {
    "score": "a score against its cut",
    "iou": "an IoU against its cut",
    "order": "two scores that changed places",
    "compare": "a value against a threshold",
    "round": "a rounding",
    "bounds": "a test of bounds",
}


def gallery(comparison: Comparison) -> list[dict[str, Any]]:
    totals = comparison.totals
    names = {each.label: each.name for each in totals.classes if each.name} if totals else {}
    return [_card(sample, names) for sample in comparison.changed_samples]


def _card(sample: ChangedSample, names: dict[int | None, str]) -> dict[str, Any]:
    return {
        "name": visible(sample.name),
        "summary": visible(describe_sample(sample)),
        "cause": visible(sample.cause or ""),
        "kinds": [kind for kind in ("dropped", "added", "relabelled", "moved") if getattr(sample.tally, kind, 0)],
        "size": sample.size,
        "picture": sample.picture,
        "unchanged": [rectangle_of(Detection(box)) for box in sample.unchanged],
        "changes": [_change(change, names) for change in sample.changes],
    }


def _change(change: Change, names: dict[int | None, str]) -> dict[str, Any]:
    detection, flip = change.reference or change.candidate, change.decision
    what = "" if detection is None or detection.label is None else names.get(detection.label) or class_name(detection)
    decision = flip and f"{flip.node}{f' ({flip.op_type})' * bool(flip.op_type)}: {flip.description}"
    return {
        "kind": change.kind,
        "what": visible(what),
        "text": visible(change.description),
        "decision": decision and visible(decision),
        "close": flip and flip.close,
        "reference": rectangle_of(change.reference),
        "candidate": rectangle_of(change.candidate),
    }


@dataclass
class MarginChart:
    """A bar is its kind, x, y, width, height and what it says. A label is its x, y and text."""

    bars: list[tuple[str, float, float, float, float, str]]
    labels: list[tuple[float, float, str]]
    kinds: dict[str, str]
    left: int = LEFT
    right: int = RIGHT
    bottom: int = _BOTTOM


def margin_chart(bins: list[MarginBin]) -> MarginChart | None:
    if not bins:
        return None
    step, tallest = min((RIGHT - LEFT) / len(bins), _WIDEST_BAR), max(sum(each.counts.values()) for each in bins)
    chart = MarginChart([], [], {kind: KINDS[kind] for each in bins for kind in each.counts})
    for place, each in enumerate(bins):
        x, y = LEFT + place * step, float(_BOTTOM)
        for kind, total in each.counts.items():
            y -= (height := total / tallest * (_BOTTOM - _TOP))
            text = f"{total:,} from {number(each.low, 2)} to {number(each.high, 2)}: {KINDS[kind]}"
            chart.bars.append((kind, round(x + 2, 1), round(y, 1), round(step - 4, 1), round(height, 1), text))
        chart.labels += [(round(x + step / 2, 1), round(y - 5, 1), f"{sum(each.counts.values()):,}")] * bool(
            each.counts
        )
    for place, edge in enumerate([bins[0].low, *(each.high for each in bins)]):
        if step > 60 or round(2 * math.log10(edge)) % 2 == 0:
            chart.labels.append((round(LEFT + place * step, 1), _BOTTOM + 16, number(edge, 1)))
    return chart
