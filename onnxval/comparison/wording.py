"""The sentences that a comparison carries."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from onnxval.report import Failure, Tally, Totals

if TYPE_CHECKING:
    from onnxval.audit.findings import Wrong
    from onnxval.comparison.gate import Results

_FAILURES = {
    "crash": "crashed",
    "timeout": "hung",
    "memory": "ran out of memory",
    "unavailable": "does not work here",
    "unsupported": "cannot run this model",
}


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 'es' if noun.endswith('s') else 's'}"


def percent(share: float) -> str:
    """With as many digits as keep it from reading as none or all."""
    texts = (f"{100 * share:.{digits}f}" for digits in range(1, 9))
    text = next((text for text in texts if 0 < float(text) < 100), f"{100 * share:.1f}")
    return f"{text.removesuffix('.0')}%"


def some(names: Sequence[str], most: int | None = 3) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most:,} more" if most and len(names) > most else "")


def of_failure(failure: Failure) -> str:
    where = f" at {failure.node}" if failure.node else ""
    return f"{failure.provider} {_FAILURES.get(failure.kind, 'failed')}{where}"


def of_faults(faults: list[Wrong]) -> str:
    """A fused region counts once: all that is known is that something in it is wrong."""
    regions = {fault.region.nodes for fault in faults if not fault.module}
    fused = sum(len(region) > 1 for region in regions)
    counts = {"wrongly exported module": sum(fault.module is not None for fault in faults)}
    counts |= {"wrong node": len(regions) - fused, "wrong fused region": fused}
    return " and ".join(count(number, noun) for noun, number in counts.items() if number)


def of_module(name: str) -> str:
    return f"the module {name}" if name else "the top module"


def of_unfit(peaks: Mapping[str, float], label: str) -> str:
    nodes = some([f"{name} (up to {peak:.3g})" for name, peak in peaks.items()])
    return f"float16 cannot hold {nodes}; {label} hid that by using float32"


def of_tally(tally: Tally) -> str:
    kinds = {"lost": tally.dropped, "added": tally.added, "relabelled": tally.relabelled, "moved": tally.moved}
    return ", ".join(f"{number:,} {kind}" for kind, number in kinds.items() if number)


def of_data_set(changed: int, total: int, totals: Totals | None, severity: float) -> str:
    """`severity` is the largest error that the gate saw."""
    is_detector = totals is not None and totals.unit == "detection"
    if changed:
        text = f"{changed:,} of {total:,} samples changed ({percent(changed / total)})"
    else:
        text = f"the results hold in all {total:,} samples"
    if totals is not None and totals.unit == "top-1 class" and totals.reference:
        share = percent(totals.kept / totals.reference)
        return f"{text}; top-1 agrees in {totals.kept:,} of {totals.reference:,} ({share})"
    if totals is not None and totals.changes:
        return f"{text}: of {count(totals.reference, totals.unit)}, {of_tally(totals)}"
    if totals is not None and is_detector:
        return f"{text}{', but ' if changed and totals.matched else ': '}{_matches(totals.matched)}"
    return f"{text}, {'by up to' if changed else 'within'} {severity:.1e} (relative)" if severity else text


def _matches(number: int) -> str:
    few = {0: "no detections on either side", 1: "the detection matches", 2: "both detections match"}
    return few.get(number, f"all {number:,} detections match")


def of_results(results: Results) -> str:
    return _of_change(results) if results.changed else _of_agreement(results)


def _of_change(results: Results) -> str:
    if results.outcome is not None and results.outcome.changed:
        report = results.outcome.report
        if report.unit != "detection":
            changed = report.dropped + report.added + report.relabelled + report.moved
            return f"{count(changed, report.unit)} changed"
        tally = Tally(report.matched, report.dropped, report.added, report.relabelled, report.moved)
        return f"of {count(len(report.reference), 'detection')}, {of_tally(tally)}"
    name, objection = next(iter(results.failing.items()))
    more = f", and {len(results.failing) - 1} more" if len(results.failing) > 1 else ""
    return f"the output {name} differs too much: {objection}{more}"


def _of_agreement(results: Results) -> str:
    report = results.outcome.report if results.outcome else None
    if report is not None and report.unit == "detection":
        return _matches(report.matched) + ", in another order" * report.reordered
    if results.identical:
        return "the results are identical"
    if results.cosine is not None:
        return "the results hold"
    return f"the results hold, within {results.severity:.1e} (relative)"
