"""A sweep as a matrix of operators and providers, followed by the cases that need a look."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

from onnxval.sweeps.results import HOW_TO_TEST, CaseResult, SweepReport
from onnxval.views.text import fold, plain

_ORDER = ("fault", "flip", "drift", "error", "inconclusive", "identical", "rounding", "precision", "unsupported")


def render_matrix(report: SweepReport, verbose: bool = False) -> str:
    failing = [result for result in report.results if result.fails(report.exact)]
    cases = len(report.results) // len(report.candidates)
    summary = f"{len({(result.operator, result.case) for result in failing})} of {cases} cases fail"
    if report.verdict == "inconclusive" and not failing:
        idle = [name for name in report.candidates if report.verdict_of(name) == "inconclusive"]
        summary = f"no case could be compared on {', '.join(idle)}"
    if count := len(report.without_cases):
        summary += f"; {count} of your kernels {'was' if count == 1 else 'were'} not tested"
    lines = [f"{report.reference} vs {', '.join(report.candidates)}   {report.verdict.upper()}   {summary}", ""]
    lines += [*_matrix(report), *_legend(report, verbose or cases == 1)]
    # Where a single case was asked for, its details are the point.
    for result in report.results if verbose or cases == 1 else failing:
        lines += _details(result, report.exact)
    lines += [
        "",
        *(f"{label}: {', '.join(f'{k} {v}' for k, v in info.items())}" for label, info in report.providers.items()),
    ]
    replays = {plain(result.replay) for result in report.results}
    return "\n".join(line if line.strip() in replays else fold(line) for line in map(plain, lines))


def _matrix(report: SweepReport) -> Iterator[str]:
    cells: dict[str, dict[str, list[CaseResult]]] = defaultdict(lambda: defaultdict(list))
    for result in report.results:
        cells[result.operator][result.candidate].append(result)
    rows = [["operator", "cases", *report.candidates]]
    for operator, results in cells.items():
        rows.append(
            [operator, str(len(results[report.candidates[0]])), *(_cell(results[name]) for name in report.candidates)]
        )
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        yield "  ".join(text.ljust(width) for text, width in zip(row, widths, strict=True)).rstrip()


def _legend(report: SweepReport, listed: bool) -> Iterator[str]:
    outcomes = {result.outcome for result in report.results}
    if outcomes & {"rounding", "precision"}:
        yield "  ULP: how many steps of its type the worst element is off; rounding makes that large near zero"
    if "unsupported" in outcomes:
        yield "  unsupported: no kernel for the case, so it was not tested" + ("" if listed else " (-v lists them)")
    if report.without_cases:
        yield f"  not tested: there are no cases for {' or '.join(report.without_cases)}; {HOW_TO_TEST}"


def _cell(results: Sequence[CaseResult]) -> str:
    counts = Counter((result.outcome, _elsewhere(result)) for result in results)
    parts = []
    for (outcome, where), count in sorted(counts.items(), key=lambda item: _ORDER.index(item[0][0])):
        worst = max(result.max_ulps for result in results if result.outcome == outcome)
        ulps = f" ({worst:{',.0f' if worst < 1e9 else '.0e'}} ULP)" if outcome in ("rounding", "precision") else ""
        parts.append(f"{count} {outcome}{where}{ulps}")
    return ", ".join(parts)


def _elsewhere(result: CaseResult) -> str:
    return f" on {result.blamed}" if result.blamed not in (None, result.candidate) else ""


def _details(result: CaseResult, exact: bool) -> Iterator[str]:
    heading = f"{result.operator}/{result.case}   {result.candidate}   {result.outcome}{_elsewhere(result)}"
    if not result.fails(exact):
        yield f"{heading}{': ' if result.description else ''}{result.description}"
        return
    yield from ("", heading, f"  {result.description}")
    if result.replay:
        yield f"  {result.replay}"
