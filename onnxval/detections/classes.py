"""A classifier's top-1 as its result."""

from __future__ import annotations

from dataclasses import dataclass, field

import numpy as np

from onnxval.detections.evidence import Evidence, ancestors, named, within
from onnxval.detections.outcome import Outcome, Values
from onnxval.numerics.margins import Array, Site, coarsest, counted, is_number, widen
from onnxval.report import Change, Detection, DetectionReport


@dataclass
class TopOne:
    output: str
    # The scores themselves stay under the gate.
    outputs: list[str] = field(default_factory=list)

    def compare(self, inputs: Values, reference_outputs: Values, candidate_outputs: Values) -> Outcome:
        outcome = Outcome(DetectionReport("top1", f"{self.output!r} holds a score for each class", "top-1 class"))
        first, second = (np.asarray(side.get(self.output)) for side in (reference_outputs, candidate_outputs))
        if not is_number(first) or not is_number(second) or first.shape != second.shape or not _has_classes(first):
            return outcome
        site = Site("top-1", "", coarsest(first, second), first)
        tables = [widen(side).reshape(len(side) if side.ndim > 1 else 1, -1) for side in (first, second)]
        with np.errstate(all="ignore"):
            for image, scores in enumerate(zip(*tables, strict=True)):
                _compare_row(outcome, site, image, *scores)
        outcome.flips = counted(outcome.flips)
        outcome.near_flips = counted([flip for flip in outcome.near_flips if flip.close])
        return outcome


def recognise(evidence: Evidence) -> TopOne | None:
    for name, scores in evidence.floats("output").items():
        if _has_classes(scores) and (evidence.asked or _is_classifier(evidence, name, scores)):
            return TopOne(name)
    return None


def _has_classes(scores: Array) -> bool:
    classes = scores.shape[1:] if scores.ndim > 1 else scores.shape
    return bool(scores.size) and sum(size > 1 for size in classes) == 1


def _is_classifier(evidence: Evidence, name: str, scores: Array) -> bool:
    if scores.ndim < 2 or scores.shape[1] == 1 or evidence.selectors(name):
        return False
    table = scores.reshape(len(scores), -1)
    if within(table, 0, 1) and np.allclose(table.sum(axis=1), 1, atol=1e-2):
        # A lone Softmax is an operator under test, not a classifier.
        return named(name, "prob|score|class") or len(list(ancestors(evidence.value(name)))) > 1
    return named(name, "^logits?$|class.*(logit|score)|log_?prob") or evidence.made_by(name, "LogSoftmax")


def _compare_row(outcome: Outcome, site: Site, image: int, reference: Array, candidate: Array) -> None:
    report = outcome.report
    was, now = int(reference.argmax()), int(candidate.argmax())
    before, after = (
        Detection(None, float(reference[was]), was, image),
        Detection(None, float(candidate[now]), now, image),
    )
    report.reference.append(before)
    report.candidate.append(after)
    rival = now if now != was else int(np.where(np.arange(len(reference)) == was, -np.inf, reference).argmax())
    own, other = ((float(reference[label]), float(candidate[label])) for label in (was, rival))
    where = f" in image {image}" if image else ""
    if was == now:
        report.matched += 1
        if min(own[0] - other[0], own[1] - other[1]) < max(abs(own[0] - own[1]), abs(other[0] - other[1])):
            subject = f"classes {was} and {rival} nearly swap{where}:"
            outcome.near_flips.append(site.overtaking((image, was), subject, own, other, near=True))
        return
    flip = site.overtaking((image, was), f"top-1{where} goes from class {was} to {now}:", own, other)
    change = Change("relabelled", before, after, description=flip.description)
    if np.isfinite([*own, *other]).all():
        flip.changed_results, change.decision = True, flip
        outcome.flips.append(flip)
    report.relabelled += 1
    report.changes.append(change)
