"""The answer as labelled rows of plain text, for the terminal, Markdown and JUnit. `limit` cuts each list short."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence

from onnxval.arithmetic import FORMATS
from onnxval.report import Comparison, Divergence, NodeReport, Report
from onnxval.views import data_set
from onnxval.views.text import describe_coverage

_STATUS_ORDER = ("identical", "rounding", "precision", "inherited", "flip", "fault", "unjudged")
_PLACES = {"cpu": "ORT CPU", "torch": "torch", "triton": "Triton", "user": "your kernels", "cuda": "CUDA"}
_DRIFT_ROWS = {"overflow": "overflow", "unexplained": "opens at", "specification": "opens at"}
FEW = 3
Row = tuple[str, str]


def pair(report: Report, comparison: Comparison) -> str:
    return f"{comparison.reference} vs {comparison.candidate}" + (f" ({report.against})" if report.against else "")


def outcome(report: Report, comparison: Comparison) -> str:
    is_let_pass = comparison.accepted and not report.exit_code_of(comparison)
    return f"PASS ({comparison.verdict.upper()})" if is_let_pass else comparison.verdict.upper()


def run_rows(report: Report, limit: int | None) -> list[Row]:
    """What holds for all comparisons."""
    rows = [(label, _provider(info)) for label, info in report.providers.items() if info]
    rows += _some([("note", note) for note in report.notes], limit and 2 * limit, "notes")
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
    """Where the providers' labels tell the sides apart, they read better than the roles."""
    if report.against is not None or comparison.reference == comparison.candidate:
        return text
    for role, label in (("reference", comparison.reference), ("candidate", comparison.candidate)):
        text = text.replace(f"on the {role}", f"on {label}").replace(f"on {role}", f"on {label}")
    return text


def comparison_rows(report: Report, comparison: Comparison, limit: int | None) -> Iterator[Row]:
    def sides(text: str) -> str:
        return with_side_names(text, report, comparison)

    divergent, samples, is_set = comparison.first_divergent, comparison.samples, comparison.samples.total > 1
    if comparison.verdict == "fault" and divergent is not None:
        yield from _fault_rows(comparison, divergent, limit)
    yield from _some([("unreadable", reason) for reason in samples.unreadable.values()], limit, "files")
    yield from (("gate", data_set.describe_gate(gate)) for gate in comparison.gates)
    yield from data_set.figures(comparison, limit)
    changes = comparison.detections.changes if comparison.detections else []
    most = limit and 1 if is_set else limit
    if shown := next((each for each in comparison.changed_samples if is_set and each.name == samples.shown), None):
        yield "worst", f"{shown.name}: {sides(data_set.describe_sample(shown))}"
    kinds = {"dropped": "lost"} if is_set else {}
    yield from _some([(kinds.get(each.kind, each.kind), sides(each.description)) for each in changes], most, "changes")
    if is_set:
        yield from _some(data_set.causes(comparison), limit, "causes")
    where = f" in {divergent.sample}" if divergent is not None and is_set and divergent.sample != samples.shown else ""
    if comparison.verdict == "flip" and divergent is not None:
        told = any(change.decision and change.decision.node == divergent.node for change in changes[:most])
        detail = "" if told else f": {sides(divergent.description)}"
        if not (is_set and told and divergent.confirmed):
            yield "decided", f"{_node(divergent)}{where}{detail}{'' if divergent.confirmed else ' (unconfirmed)'}"
    if comparison.verdict == "drift" and divergent is not None:
        yield _DRIFT_ROWS.get(divergent.cause, "largest"), f"{_node(divergent)}{where}: {divergent.description}"
    if comparison.origin:
        yield "cause", comparison.origin + _proof(comparison)
    if comparison.cure is not None:
        yield "cure", f"{comparison.cure.provider} {comparison.cure.description} (checked)"
        yield from (("python", line) for line in (comparison.cure.session_code or "").splitlines())
    if comparison.failure is not None:
        yield "error", comparison.failure.message
    near = [("near-flip", f"{flip.node}: {sides(flip.description)}") for flip in comparison.near_flips]
    if comparison.verdict != "fault" and not (limit and is_set and samples.changed):
        yield from _some(near, limit and 1, "near-flips")
    if limit is None:
        yield from (("flip", f"{flip.node}: {sides(flip.description)}") for flip in comparison.flips)
    yield from _closing_rows(comparison, limit)


def _proof(comparison: Comparison) -> str:
    divergent = comparison.first_divergent
    if divergent is None or divergent.cause not in ("tf32", "amplified", "low-precision"):
        return ""
    if not divergent.confirmed:
        return " (unconfirmed)"
    if divergent.cause == "tf32":
        return " (confirmed with TF32 off)"
    by_noise = " (confirmed: noise of that size opens such a gap)" * (comparison.verdict == "drift")
    return f" (confirmed with {FORMATS[divergent.format]} off)" if divergent.format else by_noise


def _fault_rows(comparison: Comparison, divergent: Divergence, limit: int | None) -> Iterator[Row]:
    fused = f", fused as {_names(divergent.region, limit and 6)}" if len(divergent.region) > 1 else ""
    where = "in the twin" if divergent.cause == "model" else f"on {divergent.provider}"
    where += f", in {divergent.sample}" if comparison.samples.total > 1 else ""
    yield "wrong", f"{_node(divergent)} {where}{fused}"
    yield "", divergent.description
    ran_on = next((node.ran_on for node in comparison.nodes if node.name == divergent.node), None)
    causes = {
        "kernel": f"{'your' if ran_on == 'user' else 'the'} {divergent.op_type} kernel is wrong on its own inputs",
        "model": "the two models differ here, by more than casting or quantizing explains",
        "nondeterminism": "the node does not give the same result on every run",
        "optimizer": f"ORT's optimizer: {' + '.join(divergent.optimizers) or 'no single set of passes was found'}",
    }
    yield "cause", causes.get(divergent.cause, divergent.cause) + ("" if divergent.confirmed else " (unconfirmed)")
    if others := [name for name in comparison.faults if name not in divergent.region]:
        yield "also wrong", _names(_by_region(others, comparison.nodes, limit and 4), limit and 6)


def _by_region(names: list[str], nodes: list[NodeReport], limit: int | None) -> list[str]:
    """Nodes that were judged only together are named together."""
    blamed = set(names)
    regions = {node.name: node.region for node in nodes if len(node.region) > 1 and blamed.issuperset(node.region)}
    return list(dict.fromkeys(f"fused ({_names(regions[name], limit)})" if name in regions else name for name in names))


def _closing_rows(comparison: Comparison, limit: int | None) -> Iterator[Row]:
    samples = comparison.samples
    if samples.total > 1:
        names = [each.name for each in comparison.changed_samples] or samples.changed
        yield "samples", data_set.describe_rate(samples) + (f": {_names(names, limit)}" if names else "")
    if comparison.detections is not None:
        yield "results", comparison.detections.assumed
    if comparison.nodes and (samples.inspected or samples.total <= 1):
        yield "nodes", _node_counts(comparison.nodes)
    if samples.total:
        is_cleared = comparison.coverage.judged and not (comparison.faults or comparison.doubts or comparison.failure)
        yield "judged", "no node was found wrong: " * bool(is_cleared) + describe_coverage(comparison.coverage)
    yield from _some([("not judged", text) for text in comparison.not_inspected], limit, "reasons")
    yield from _some([("note", text) for text in comparison.notes], limit, "notes")
    if samples.total > 1 and comparison.verdict in ("flip", "drift") and not comparison.gates:
        yield "gate", f"none, so any change fails; {data_set.suggested_gates(comparison)} can let some pass"


def _node(divergent: Divergence) -> str:
    return f"{divergent.node} ({divergent.op_type})" if divergent.op_type else divergent.node


def _node_counts(nodes: list[NodeReport]) -> str:
    nodes = [node for node in nodes if node.counted]
    statuses = Counter(node.status for node in nodes)
    counts = ", ".join(f"{statuses[status]:,} {status}" for status in _STATUS_ORDER if statuses[status])  # type: ignore[index]
    places = Counter(node.ran_on for node in nodes if node.ran_on != "folded")
    ran = ", ".join(f"{number:,} {_PLACES.get(place, place)}" for place, number in places.most_common())
    return f"{len(nodes):,}: {counts}" + (f"; ran on: {ran}" if ran else "")


def _names(names: Sequence[str], limit: int | None) -> str:
    more = f" and {len(names) - limit:,} more" if limit and len(names) > limit else ""
    return ", ".join(names[:limit]) + more


def _some(rows: list[Row], limit: int | None, what: str) -> list[Row]:
    if limit is None or len(rows) <= limit + 1:
        return rows
    return [*rows[:limit], ("", f"and {len(rows) - limit:,} more {what} (-v lists them)")]


def _provider(info: dict[str, str]) -> str:
    return ", ".join(value if key == "device" else f"{key} {value}" for key, value in info.items())
