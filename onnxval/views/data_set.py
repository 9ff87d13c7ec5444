"""How the views word what holds for a whole data set."""

from __future__ import annotations

from collections.abc import Iterator

from onnxval.comparison.wording import count, of_tally, percent
from onnxval.report import ChangedSample, Comparison, Detection, GateResult, MeanAveragePrecision, Samples, Tally

KINDS = {"dropped": "lost", "added": "added", "relabelled": "relabelled", "moved": "moved"}


def describe_gate(gate: GateResult) -> str:
    state = "holds" if gate.holds else "cannot be checked" if gate.value is None else "FAILS"
    if gate.holds and gate.name == "box-iou" and gate.value is not None and gate.value < gate.limit:
        state = "says what has moved"
    return f"--{gate.name} {gate.limit:.10g} {state}: {gate.description}"


def describe_rate(samples: Samples) -> str:
    low, high = map(percent, samples.interval)
    expected = f"on more data like this, expect {low} to {high} (95% confidence interval)"
    return f"{len(samples.changed):,} of {samples.total:,} changed; {expected}"


def describe_worst(sample: ChangedSample) -> str:
    """With its worst change, which says what happened to which box."""
    if sample.tally is None or not sample.changes:
        return f"{sample.name}: {sample.description}"
    change, text = sample.changes[0], sample.description
    if (detection := change.reference or change.candidate) and detection.box is not None:
        text = text.replace("): ", f") is {KINDS[change.kind]}: ", 1).replace(") is moved: ", ") has moved: ", 1)
    return f"{sample.name}{f' ({of_tally(sample.tally)})' * (sample.tally.changes > 1)}: {text}"


def describe_sample(sample: ChangedSample) -> str:
    if sample.tally is None or not sample.tally.changes:
        return sample.description
    return f"{of_tally(sample.tally)}, of {sample.tally.reference:,}"


def describe_map(found: MeanAveragePrecision) -> str:
    if found.labels is None:
        return f"{found.candidate:.4f} on the candidate, taking the reference's detections for the labels"
    change = f"{found.candidate - found.reference:+.4f}"
    return f"{found.reference:.4f} on the reference, {found.candidate:.4f} on the candidate ({change}); {found.assumed}"


def class_name(found: Tally | Detection) -> str:
    return found.name or f"class {found.label}"


def figures(comparison: Comparison, limit: int | None) -> Iterator[tuple[str, str]]:
    totals, is_set = comparison.totals, comparison.samples.total > 1
    if is_set:
        yield "samples", describe_rate(comparison.samples)
    if totals is not None and is_set and comparison.verdict != "identical":
        if totals.unit == "detection" and totals.reference:
            yield "detections", "; ".join(_differences(totals))
        changed = [each for each in totals.classes if each.changes] if len(totals.classes) > 1 else []
        listed = [f"{class_name(each)}: {of_tally(each)}, of {each.reference:,}" for each in changed[:limit]]
        if listed:
            more = f"; and {len(changed) - len(listed):,} more (-v lists them)" * (len(listed) < len(changed))
            yield "by class", "; ".join(listed) + more
    if comparison.map is not None and (comparison.map.labels or comparison.samples.changed):
        yield "mAP", describe_map(comparison.map)


def _differences(tally: Tally) -> Iterator[str]:
    yield f"{tally.kept:,} of {tally.reference:,} kept ({percent(tally.kept / tally.reference)})"
    if tally.mean_iou is not None:
        yield f"IoU between the two sides {tally.mean_iou:.4g} on average, lowest {tally.lowest_iou:.4g}"
    if tally.mean_score_change is not None:
        yield f"scores differ by {tally.mean_score_change:.2g} on average, at most {tally.largest_score_change:.2g}"


def causes(comparison: Comparison, limit: int | None = None) -> list[str]:
    groups = [(len(group.samples), group.description) for group in comparison.causes]
    if limit and len(groups) > limit + 1:
        groups[limit:] = [(sum(size for size, _ in groups[limit:]), "other causes, or not traced (-v lists them)")]
    return [f"{count(size, 'sample')}: {description}" for size, description in groups]


def suggested_gates(comparison: Comparison) -> str:
    if comparison.totals is None:
        return "--max-changed, --min-cosine or --atol"
    has_boxes = comparison.totals.unit == "detection"
    return "--max-changed, --min-recall or --max-map-drop" if has_boxes else "--max-changed or --min-recall"
