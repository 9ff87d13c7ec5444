"""The answer as labelled rows of plain text, for the terminal, Markdown and JUnit. `limit` cuts each list short."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import PurePath

from onnxval.arithmetic import FORMATS
from onnxval.comparison.wording import count, some
from onnxval.report import Change, Comparison, Divergence, NodeReport, Report
from onnxval.views import data_set, exports
from onnxval.views.text import describe_coverage

_STATUS_ORDER = ("identical", "rounding", "precision", "inherited", "flip", "fault", "unjudged")
_PLACES = {"cpu": "ORT CPU", "torch": "torch", "triton": "Triton", "user": "your kernels", "cuda": "CUDA"}
_LONGEST_SIDE = 24
FEW = 3
Row = tuple[str, str]


def pair(report: Report, comparison: Comparison) -> str:
    if (files := _file_names(report)) and comparison.reference == comparison.candidate:
        return f"{files[0]} vs {files[1]} on {comparison.candidate}"
    twin = files[1] if files else report.against
    return f"{comparison.reference} vs {comparison.candidate}" + (f" ({twin})" if twin else "")


def _file_names(report: Report) -> tuple[str, str] | None:
    """Of a model and its twin, if those tell them apart."""
    first, second = PurePath(report.model).name, PurePath(report.against or "").name
    return (first, second) if first.endswith(".onnx") and second.endswith(".onnx") and first != second else None


def outcome(report: Report, comparison: Comparison) -> str:
    is_let_pass = comparison.accepted and not report.exit_code_of(comparison)
    verdict, coverage = comparison.verdict, comparison.coverage
    is_unchecked = coverage.nodes and not coverage.judged and verdict not in ("fault", "error", "inconclusive")
    word, *remarks = ["PASS"] * is_let_pass + [verdict.upper()] + ["results only"] * bool(is_unchecked)
    return f"{word} ({', '.join(remarks)})" if remarks else word


def run_rows(report: Report, limit: int | None) -> list[Row]:
    """What holds for all comparisons."""
    rows = [(label, _provider(info)) for label, info in report.providers.items() if info]
    rows += _first_rows([("note", note) for note in report.notes], limit and 2 * limit, "notes")
    passing = [
        each for each in report.comparisons if each.accepted or each.verdict in ("identical", "rounding", "precision")
    ]
    codes = set(map(report.exit_code_of, passing)) & {report.exit_code}
    if 1 in codes:
        rows.append(("note", "--exact asks for the same bits, so this fails"))
    if 3 in codes:
        rows.append(("note", "--strict asks for every node of every sample to be judged, so this exits with 3"))
    return rows


def with_side_names(text: str, report: Report, comparison: Comparison) -> str:
    """Where short names tell the sides apart, they read better than the roles."""
    names = comparison.reference, comparison.candidate
    if report.against is not None:
        first, second = (name.removesuffix(".onnx") for name in _file_names(report) or ("", ""))
        names = first, second
    if names[0] == names[1] or max(map(len, names)) > _LONGEST_SIDE:
        return text
    # One provider is itself called `reference`. The role comes only in a sentence that names both roles.
    if "reference" in names and not re.search(r"\bon (the )?candidate\b", text):
        return text
    by_role = dict(zip(("reference", "candidate"), names, strict=True))
    return re.sub(r"\bon (?:the )?(reference|candidate)\b(?!')", lambda found: f"on {by_role[found[1]]}", text)


def comparison_rows(report: Report, comparison: Comparison, limit: int | None) -> Iterator[Row]:
    """What a reader asks, in that order: may I ship, why, what is the worst, what helps, and how much was checked."""
    for label, text in _comparison_rows(comparison, limit):
        yield label, text if label in ("python", "run") else with_side_names(text, report, comparison)


def _comparison_rows(comparison: Comparison, limit: int | None) -> Iterator[Row]:
    divergent, samples, is_set = comparison.first_divergent, comparison.samples, comparison.samples.total > 1
    if comparison.verdict == "fault" and divergent is not None:
        yield from _fault_rows(comparison, divergent, limit) if divergent.module is None else ()
        yield from exports.module_rows(comparison, limit)
        yield from _other_faults(comparison, divergent, limit)
    yield from _first_rows([("unreadable", reason) for reason in samples.unreadable.values()], limit, "files")
    yield from (("gate", data_set.describe_gate(gate)) for gate in comparison.gates)
    changes = comparison.detections.changes if comparison.detections else []
    told = changes[: limit and 1 if is_set else limit]
    yield from _under("why", _reasons(comparison, told, limit))
    if shown := next((each for each in comparison.changed_samples if is_set and each.name == samples.shown), None):
        yield "worst", data_set.describe_worst(shown)
    if not (shown and limit):
        yield from _first_rows([(data_set.KINDS[each.kind], each.description) for each in changes], limit, "changes")
    if comparison.cure is not None:
        yield "fix", f"use {comparison.cure.provider}, which {comparison.cure.description} (checked)"
        yield from (("python", line) for line in (comparison.cure.session_code or "").splitlines())
    if comparison.repair is not None:
        yield "fix", "leave some nodes in float32; this finds the fewest, and writes that model:"
        yield "run", comparison.repair
    if comparison.failure is not None:
        yield "error", comparison.failure.message
    yield from data_set.figures(comparison, limit)
    near = [("near miss", f"{flip.node}: {flip.description}") for flip in comparison.near_flips]
    if comparison.verdict != "fault" and not (limit and is_set and samples.changed):
        yield from _first_rows(near, limit and 1, "decisions that nearly flipped")
    if limit is None:
        yield from (("flip", f"{flip.node}: {flip.description}") for flip in comparison.flips)
    yield from _closing_rows(comparison, limit)


def _reasons(comparison: Comparison, told: list[Change], limit: int | None) -> Iterator[str]:
    """Where the error comes from, and then what it did. `told` are the changes that have a row of their own."""
    divergent, samples, is_set = comparison.first_divergent, comparison.samples, comparison.samples.total > 1
    if comparison.origin:
        # The row on what was checked says that.
        yield comparison.origin.removesuffix("; no kernel is wrong") + _proof(comparison)
    where = f" in {divergent.sample}" if divergent is not None and is_set and divergent.sample != samples.shown else ""
    if comparison.verdict == "flip" and divergent is not None:
        is_told = any(change.decision and change.decision.node == divergent.node for change in told)
        if not (is_set and is_told and divergent.confirmed):
            detail = "" if is_told else f": {divergent.description}"
            yield f"a close call in {_node(divergent)} went the other way{where}{detail}{_doubt(divergent)}"
    if comparison.verdict == "drift" and divergent is not None:
        yield f"{_node(divergent)}{where}: {divergent.description}"
    if is_set:
        yield from data_set.causes(comparison, limit)


def _under(label: str, lines: Iterable[str]) -> list[Row]:
    return [("" if place else label, line) for place, line in enumerate(lines)]


def _doubt(divergent: Divergence) -> str:
    return "" if divergent.confirmed else " (unconfirmed)"


def _proof(comparison: Comparison) -> str:
    divergent = comparison.first_divergent
    if divergent is None or divergent.cause not in ("tf32", "amplified", "low-precision"):
        return ""
    if not divergent.confirmed:
        return " (unconfirmed)"
    if divergent.damage:
        return " (checked)"
    if divergent.cause == "tf32":
        return " (confirmed with TF32 off)"
    if divergent.format:
        return f" (confirmed with {FORMATS[divergent.format]} off)"
    proof = " (confirmed: noise of that size opens such a gap)" if divergent.cause == "amplified" else " (checked)"
    return proof * (comparison.verdict == "drift")


def _fault_rows(comparison: Comparison, divergent: Divergence, limit: int | None) -> Iterator[Row]:
    is_users = any(node.name == divergent.node and node.ran_on == "user" for node in comparison.nodes)
    is_fused, region = len(divergent.region) > 1, some(divergent.region, limit and 6)
    where = "in the second model" if divergent.cause == "model" else f"on {divergent.provider}"
    if divergent.cause == "kernel" and _is_wrong_on_both(comparison, divergent):
        where = "on both sides"
    where += f", in {divergent.sample}" if comparison.samples.total > 1 else ""
    if is_users and is_fused:
        whose = "your fused"
        yield "wrong", f"your fused kernel {where}, in place of {region}"
    else:
        whose = f"{'your' if is_users else 'the'} {divergent.op_type}"
        together = "among" if divergent.cause == "model" else "fused as"
        yield "wrong", f"{_node(divergent)} {where}" + f", {together} {region}" * is_fused
    yield "", divergent.description
    causes = {
        "kernel": f"{whose} kernel gives a wrong output for the inputs that it got",
        "model": "the two models differ here, by more than casting or quantizing explains",
        "nondeterminism": "the node does not give the same result on every run",
        "optimizer": f"ORT's optimizer: {' + '.join(divergent.optimizers)}"
        if divergent.optimizers
        else "the runtime's optimizer: no single set of passes was found",
    }
    yield "why", (divergent.diagnosis or causes.get(divergent.cause, divergent.cause)) + _doubt(divergent)


def _is_wrong_on_both(comparison: Comparison, divergent: Divergence) -> bool:
    """To name one side alone would clear the other."""
    node = next((node for node in comparison.nodes if node.name == divergent.node), None)
    return node is not None and all(own is not None and own.outside for own in (node.own, node.reference_own))


def _other_faults(comparison: Comparison, divergent: Divergence, limit: int | None) -> Iterator[Row]:
    if comparison.wrong_modules:
        own = (node.name for node in comparison.nodes if node.own is not None and node.own.outside)
        others, where = [name for name in own if name in comparison.faults], f", on {comparison.candidate}"
    else:
        others, where = comparison.faults, ""
    if others := [name for name in others if name not in divergent.region or divergent.module is not None]:
        yield "also wrong", some(_by_region(others, comparison.nodes, limit and 4), limit and 6) + where


def _by_region(names: list[str], nodes: list[NodeReport], limit: int | None) -> list[str]:
    """Nodes that were judged only together are named together."""
    blamed = set(names)
    regions = {node.name: node.region for node in nodes if len(node.region) > 1 and blamed.issuperset(node.region)}
    return list(dict.fromkeys(f"fused ({some(regions[name], limit)})" if name in regions else name for name in names))


def _closing_rows(comparison: Comparison, limit: int | None) -> Iterator[Row]:
    samples = comparison.samples
    if limit is None and samples.total > 1 and samples.changed:
        yield "changed", ", ".join([each.name for each in comparison.changed_samples] or samples.changed)
    if comparison.detections is not None:
        yield "read as", comparison.detections.assumed
    if comparison.nodes and (samples.inspected or samples.total <= 1):
        yield from _node_counts([node for node in comparison.nodes if node.counted], is_brief=limit is not None)
    if samples.total:
        is_assumed = any(own and own.undeclared for each in comparison.nodes for own in (each.own, each.reference_own))
        is_cleared = not (comparison.faults or comparison.doubts or comparison.failure or is_assumed)
        yield "checked", describe_coverage(comparison.coverage, is_cleared)
    yield from _first_rows([("not judged", text) for text in comparison.not_inspected], limit, "reasons")
    told = comparison.first_divergent and comparison.first_divergent.diagnosis
    yield from _first_rows([("note", text) for text in comparison.notes if text != told], limit, "notes")
    if samples.total > 1 and comparison.verdict in ("flip", "drift") and not comparison.gates:
        yield "note", f"any change fails; to allow some, set {data_set.suggested_gates(comparison)}"
    elif comparison.verdict in ("flip", "drift") and _only_define_changes(comparison):
        yield "note", "--box-iou and --min-cosine only say what counts as a change; --max-changed lets some pass"


def _only_define_changes(comparison: Comparison) -> bool:
    """Whether it fails although every gate holds."""
    return {gate.holds and gate.name in ("box-iou", "min-cosine") for gate in comparison.gates} == {True}


def _node(divergent: Divergence) -> str:
    return f"{divergent.node} ({divergent.op_type})" if divergent.op_type else divergent.node


def _node_counts(nodes: list[NodeReport], is_brief: bool) -> Iterator[Row]:
    """In brief, only where the candidate ran in several places, as after a fall-back."""
    statuses = Counter[str](node.status for node in nodes)
    places = Counter(node.ran_on for node in nodes if node.ran_on not in ("folded", ""))
    if len(places) > is_brief:
        ran = (f"{_PLACES.get(place, place)} ({count(number, 'node')})" for place, number in places.most_common())
        yield "ran on", ", ".join(ran)
    if not is_brief:
        yield "nodes", ", ".join(f"{statuses[status]:,} {status}" for status in _STATUS_ORDER if statuses[status])


def _first_rows(rows: list[Row], limit: int | None, what: str) -> list[Row]:
    if limit is None or len(rows) <= limit + 1:
        return rows
    return [*rows[:limit], ("", f"and {len(rows) - limit:,} more {what} (-v lists them)")]


def _provider(info: dict[str, str]) -> str:
    return ", ".join(value if key == "device" else f"{key} {value}" for key, value in info.items())
