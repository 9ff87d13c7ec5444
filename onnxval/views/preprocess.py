"""A preprocessing check on one screen: the answer, the mistakes, the figures."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

from onnxval.preprocess.result import TOLERANCE, Effect, Gap, PreprocessReport
from onnxval.views.text import fold, plain

_CHANGES_SHOWN = 5


def render_preprocess(report: PreprocessReport) -> str:
    count = f"{report.images} {'image' if report.images == 1 else 'images'}"
    if report.mismatched:
        headline = f"MISMATCH   more than {TOLERANCE:g} levels from the recipe in {len(report.mismatched)} of {count}"
    else:
        headline = f"MATCH   within {TOLERANCE:g} levels of the recipe in {count}"
    facts = [("recipe", report.recipe), *_diagnosis(report), *_effects(report.effects)]
    if report.untested:
        facts.append(("untested", f"these images would not show {', '.join(report.untested)}"))
    facts += [("note", note) for note in report.notes]
    lines = [f"{report.subject}   {headline}", *(f"  {label:<9} {text}" for label, text in facts), *_table(report)]
    return "\n".join(fold(plain(line), 12) for line in lines)


def _diagnosis(report: PreprocessReport) -> Iterator[tuple[str, str]]:
    diagnosis = report.diagnosis
    for mistake in diagnosis.mistakes:
        yield "mistake" if diagnosis.confirmed else "suspect", f"{mistake.description} [{mistake.name}]"
        yield "", f"cure: {mistake.cure}"
    if diagnosis.residual is not None:
        these = "this mistake" if len(diagnosis.mistakes) == 1 else "these mistakes"
        yield "checked", f"the recipe with {these} gives every image within {diagnosis.residual:.2f} levels"
    elif report.mismatched and not diagnosis.confirmed:
        yield "cause", "no combination of the known mistakes explains the whole difference"
    for names in diagnosis.alternatives:
        yield "or", f"{' with '.join(names)}, which these images cannot tell from that"


def _effects(effects: list[Effect]) -> Iterator[tuple[str, str]]:
    if not effects:
        return
    changed = sum(effect.changed for effect in effects)
    yield "model", f"its results change in {changed} of {len(effects)}" if changed else "its results hold"
    found = [(Path(effect.image).name, effect.detections) for effect in effects if effect.detections]
    if found:
        kinds = ("matched", "dropped", "added", "relabelled", "moved")
        counts = ", ".join(f"{sum(getattr(each, kind) for _, each in found)} {kind}" for kind in kinds)
        yield "", f"by {found[0][1].unit}: {counts} (the reference is the recipe)"
    changes = [(change.kind, f"{image}: {change.description}") for image, each in found for change in each.changes]
    yield from changes[:_CHANGES_SHOWN]
    if len(changes) > _CHANGES_SHOWN:
        yield "", f"and {len(changes) - _CHANGES_SHOWN} more, in --json"
    for name in list(effects[0].outputs)[:_CHANGES_SHOWN]:
        errors = [effect.outputs.get(name) for effect in effects]
        known = [error for error in errors if error is not None]
        size = f"up to {max(known):.2%} relative L2" if len(known) == len(errors) else "another shape, or NaN"
        yield "output", f"{name}: {size}"


def _table(report: PreprocessReport) -> Iterator[str]:
    if not report.agreements[0].content.values:
        return
    yield ""
    yield f"  {'levels from':<15}{'content: worst':>16}{'mean':>10}{'padding: worst':>18}{'mean':>10}"
    for row in report.agreements:
        figures = f"{_figures(row.content, 16)}{_figures(row.padding, 18)}"
        yield f"  {row.implementation:<15}{figures}   {row.note or ''}".rstrip()


def _figures(gap: Gap, width: int) -> str:
    return f"{gap.worst:>{width}.2f}{gap.mean:>10.2f}" if gap.values else f"{'-':>{width}}{'-':>10}"
