"""One line for each changed detection."""

from __future__ import annotations

from onnxval.numerics.margins import figures
from onnxval.report import Change, Detection


def describe(change: Change, detail: str = "") -> str:
    """`class 3 at (212, 88, 260, 149): score 0.50003 on reference, 0.49991 on candidate, cut 0.5`."""
    reference, candidate, flip = change.reference, change.candidate, change.decision
    detection = reference or candidate
    assert detection is not None
    parts = [detail] if detail else []
    if reference and candidate and change.kind == "relabelled":
        parts.append(f"{class_of(candidate)} on candidate")
    if reference and candidate and reference.score is not None and candidate.score is not None:
        parts.append("score {} on reference, {} on candidate".format(*figures(reference.score, candidate.score)))
    elif flip and _cuts(change, detection):
        shown = figures(flip.reference, flip.candidate, flip.threshold)  # type: ignore[arg-type]
        return "{}: score {} on reference, {} on candidate, cut {}".format(name(detection), *shown)
    elif not (reference and candidate):
        score = "" if detection.score is None else f"score {detection.score:.5g} "
        parts.append(f"{score}on {'reference' if reference else 'candidate'} only")
    if flip:
        parts.append(flip.description)
    return f"{name(detection)}: {'; '.join(parts)}"


def name(detection: Detection) -> str:
    what = "box" if detection.label is None else class_of(detection)
    if detection.box is None:
        what = f"box {detection.anchor}" + (f" of {what}" if detection.label is not None else "")
    else:
        what += f" at {place(detection)}"
    return what + (f" in image {detection.image}" if detection.image else "")


def class_of(detection: Detection) -> str:
    """`dog (class 16)`, or `class 16` if the model does not name it."""
    return f"{detection.name} (class {detection.label})" if detection.name else f"class {detection.label}"


def place(detection: Detection) -> str:
    assert detection.box is not None
    digits = 0 if max(map(abs, detection.box)) > 32 else 3
    return "(" + ", ".join(f"{round(edge, digits) + 0.0:g}" for edge in detection.box) + ")"


def _cuts(change: Change, detection: Detection) -> bool:
    """Whether the change's decision is the score cut of that very detection."""
    flip = change.decision
    if flip is None or flip.kind not in ("score", "compare") or flip.threshold is None:
        return False
    if flip.kind == "score" and flip.element[-1] == detection.anchor:
        return True
    return detection.score == (flip.reference if change.reference else flip.candidate)
