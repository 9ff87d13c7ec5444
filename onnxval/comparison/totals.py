"""The figures of a whole data set: rates, detections by class, causes, and how near the flips were."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Mapping
from statistics import NormalDist
from typing import TypeVar

import numpy as np

from onnxval.comparison.sample_result import FATES
from onnxval.comparison.summary import Summary
from onnxval.numerics.margins import Array
from onnxval.report import CauseGroup, ChangedSample, Flip, MarginBin, Samples, Tally, Totals

_Tally = TypeVar("_Tally", bound=Tally)
_CONFIDENCE = 0.95
_SMALLEST_MARGIN = 1e-9
_DECISIONS = {
    "score": "the score cut",
    "iou": "the IoU cut",
    "order": "the order of two scores",
    "compare": "a comparison",
    "round": "a rounding",
    "bounds": "a test of bounds",
}
NOT_TRACED = "not traced to a decision (--inspect all traces every sample)"


def samples_of(summary: Summary, shown: int | None) -> Samples:
    changed, inspected, flipped = (
        [summary.names[sample] for sample in sorted(each)]
        for each in (summary.changed, summary.audited, summary.flipped - summary.drifted)
    )
    total = len(summary.compared)
    found = Samples(total, changed, len(changed) / max(total, 1), inspected, flipped=flipped)
    found.shown, found.interval = None if shown is None else summary.names[shown], wilson_interval(len(changed), total)
    return found


def wilson_interval(hits: int, total: int) -> tuple[float, float]:
    """Written out, since importing scipy.stats takes longer than most comparisons."""
    if not total:
        return 0.0, 1.0
    z = NormalDist().inv_cdf((1 + _CONFIDENCE) / 2)
    centre, reach = hits + z**2 / 2, z * math.sqrt(hits * (total - hits) / total + z**2 / 4)
    low, high = (centre - reach) / (total + z**2), (centre + reach) / (total + z**2)
    return low if hits else 0.0, high if hits < total else 1.0


def totals_of(summary: Summary) -> Totals | None:
    results = [each for _, each in sorted(summary.results.items()) if each.unit is not None]
    if not results:
        return None
    theirs, ours = (np.concatenate([each.rows(role) for each in results]) for role in (0, 1))
    rows = np.concatenate([theirs, ours[ours["fate"] == FATES.index("added")]])
    totals = _measured(Totals(*np.sum([each.counts for each in results], axis=0).tolist()), rows)
    totals.unit = results[0].unit or ""
    for label in map(int, np.unique(rows["label"][np.isfinite(rows["label"])])):
        own = rows[rows["label"] == label]
        tally = Tally(*np.bincount(own["fate"], minlength=len(FATES)).tolist())
        tally.label, tally.name = label, summary.class_names.get(label)
        totals.classes.append(_measured(tally, own))
    totals.classes.sort(key=lambda each: (each.dropped + each.relabelled, each.changes, each.reference), reverse=True)
    return totals


def _measured(tally: _Tally, rows: Array) -> _Tally:
    overlaps, changes = (rows[name][np.isfinite(rows[name])].astype(np.float64) for name in ("iou", "change"))
    if len(overlaps):
        tally.mean_iou, tally.lowest_iou = float(overlaps.mean()), float(overlaps.min())
    if len(changes):
        tally.mean_score_change, tally.largest_score_change = float(changes.mean()), float(changes.max())
    return tally


def changed_samples(summary: Summary, origins: Mapping[int, str]) -> list[ChangedSample]:
    """`origins` has what an experiment showed to be at work in a sample, such as TF32."""
    found = []
    for sample in summary.worst_first():
        result, explanation = summary.results[sample], summary.detailed.get(sample, summary.explanations[sample])
        cause = None if summary.faults else _cause(summary, sample, origins.get(sample))
        changed = ChangedSample(summary.names[sample], explanation.description, cause, size=result.size)
        changed.tally, changed.changes = Tally(*result.counts) if result.unit else None, list(explanation.changes)
        found.append(changed)
    return found


def _cause(summary: Summary, sample: int, origin: str | None) -> str:
    decision, result = summary.explanations[sample].decision, summary.results[sample]
    if sample in summary.random:
        text = "a random node changed the results"
    elif decision is not None and decision.close:
        is_whole = sample in summary.flipped - summary.drifted
        text = f"a close call on {_decision(decision)} went the other way{'' if is_whole else ', among other changes'}"
    elif decision is not None:
        text = f"{_decision(decision)} went the other way, because the values are far apart"
    elif result.unit == "detection" and not any(result.counts[1:]):
        text = "the detections are the same, but scores or other numbers differ by more than the tolerance"
    elif not (sample in summary.drifted and summary.audited):
        return NOT_TRACED if origin is None else f"{origin}; {NOT_TRACED}"
    else:
        text = "the numbers drifted apart, and no single decision was found to blame"
    return text if origin is None else f"{origin}, then {text}"


def _decision(flip: Flip) -> str:
    where = f"in {flip.node} ({flip.op_type})" if flip.op_type else "after the model"
    return f"{_DECISIONS[flip.kind]} {where}"


def cause_groups(changed: list[ChangedSample]) -> list[CauseGroup]:
    """The largest first, but those that say nothing last."""
    groups = defaultdict(list)
    for sample in changed:
        groups[sample.cause].append(sample.name)
    found = [CauseGroup(cause, names) for cause, names in groups.items() if cause is not None]
    return sorted(found, key=lambda group: (NOT_TRACED in group.description, -len(group.samples)))


def margin_bins(summary: Summary) -> list[MarginBin]:
    """Two bins to a power of ten, without gaps. The first holds all that is smaller too."""
    counts: dict[int, Counter[str]] = defaultdict(Counter)
    for explanation in summary.explanations.values():
        for kind, margin in explanation.margins:
            counts[math.floor(2 * math.log10(max(margin, _SMALLEST_MARGIN)))][kind] += 1
    steps = range(min(counts), max(counts) + 1) if counts else ()
    return [MarginBin(10 ** (step / 2), 10 ** ((step + 1) / 2), dict(sorted(counts[step].items()))) for step in steps]
