"""How the views word what holds for a whole data set."""

from __future__ import annotations

from collections.abc import Iterator

from onnxval.comparison.wording import count, of_tally, percent
from onnxval.report import ChangedSample, Comparison, Detection, GateResult, MeanAveragePrecision, Samples, Tally


def describe_gate(gate: GateResult) -> str:
    state = "holds" if gate.holds else "cannot be checked" if gate.value is None else "FAILS"
    return f"--{gate.name} {gate.limit:.10g} {state}: {gate.description}"


def describe_rate(samples: Samples) -> str:
    low, high = map(percent, samples.interval)
    rate = f"{percent(samples.flip_rate)}; 95% confidence interval {low} to {high}"
    return f"{len(samples.changed):,} of {samples.total:,} changed ({rate})"


def describe_sample(sample: ChangedSample) -> str:
    if sample.tally is None or not sample.tally.changes:
        return sample.description
    return f"{of_tally(sample.tally)}, of {sample.tally.reference:,}"


def describe_map(found: MeanAveragePrecision) -> str:
    if found.labels is None:
        return f"{found.candidate:.4f} for the candidate, with the reference's detections as labels"
    change = f"{found.candidate - found.reference:+.4f}"
    return f"{found.reference:.4f} on the reference, {found.candidate:.4f} on the candidate ({change}); {found.assumed}"


def class_name(found: Tally | Detection) -> str:
    return found.name or f"class {found.label}"


def figures(comparison: Comparison, limit: int | None) -> Iterator[tuple[str, str]]:
    totals = comparison.totals
    if totals is not None and comparison.samples.total > 1 and comparison.verdict != "identical":
        if totals.unit == "detection" and totals.reference:
            yield "detections", "; ".join(_differences(totals))
        changed = [each for each in totals.classes if each.changes] if len(totals.classes) > 1 else []
        listed = [f"{class_name(each)} ({each.reference:,}): {of_tally(each)}" for each in changed[:limit]]
        if listed:
            yield (
                "by class",
                "; ".join(listed) + f"; and {len(changed) - len(listed):,} more" * (len(listed) < len(changed)),
            )
    if comparison.map is not None and (comparison.map.labels or comparison.samples.changed):
        yield "mAP", describe_map(comparison.map)


def _differences(tally: Tally) -> Iterator[str]:
    yield f"{tally.kept:,} of {tally.reference:,} kept ({percent(tally.kept / tally.reference)})"
    if tally.mean_iou is not None:
        yield f"IoU {tally.mean_iou:.4g} on average, lowest {tally.lowest_iou:.4g}"
    if tally.mean_score_change is not None:
        yield f"scores differ by {tally.mean_score_change:.2g} on average, at most {tally.largest_score_change:.2g}"


def causes(comparison: Comparison) -> list[tuple[str, str]]:
    return [
        ("" if place else "why", f"{count(len(group.samples), 'sample')}: {group.description}")
        for place, group in enumerate(comparison.causes)
    ]


def suggested_gates(comparison: Comparison) -> str:
    if comparison.totals is None:
        return "--max-changed, --min-cosine or --atol"
    has_boxes = comparison.totals.unit == "detection"
    return "--max-changed, --min-recall or --max-map-drop" if has_boxes else "--max-changed or --min-recall"
