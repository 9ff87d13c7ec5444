"""The report as JUnit XML: a suite for each comparison. Something in it fails exactly when the exit code is not 0."""

from __future__ import annotations

from xml.etree.ElementTree import Element, SubElement, indent, tostring

from onnxval.report import Comparison, Report
from onnxval.views import data_set, rows
from onnxval.views.text import describe_coverage, plain

_MOST_SAMPLES = 100
_COUNTED = {"tests": "testcase", "failures": "failure", "errors": "error", "skipped": "skipped"}


def render(report: Report) -> str:
    root = Element("testsuites", name=plain(f"onnxval {report.model}"))
    root.extend([_suite(report, comparison) for comparison in report.comparisons])
    for element in (root, *root):
        element.attrib |= {name: str(len(list(element.iter(tag)))) for name, tag in _COUNTED.items()}
    indent(root)
    return f'<?xml version="1.0" encoding="utf-8"?>\n{tostring(root, encoding="unicode")}\n'


def _suite(report: Report, comparison: Comparison) -> Element:
    suite = Element("testsuite", name=plain(rows.pair(report, comparison)))

    def add_case(name: str, problem: str | None, message: str, text: str = "") -> None:
        case = SubElement(suite, "testcase", name=plain(name), classname=suite.attrib["name"])
        if problem is None:
            SubElement(case, "system-out").text = f"{plain(message)}\n{text}".strip()
        else:
            SubElement(case, problem, message=plain(message)).text = text

    lines = [*rows.comparison_rows(report, comparison, rows.FEW), *rows.run_rows(report, rows.FEW)]
    if comparison.samples.total > 1:
        lines += [(each.name, each.description) for each in comparison.changed_samples[:_MOST_SAMPLES]]
    problem = {0: None, 1: "failure"}.get(report.exit_code_of(comparison), "error")
    headline = f"{rows.outcome(report, comparison)}: {comparison.summary}"
    add_case("verdict", problem, headline, "\n".join(plain(f"{label:<10} {text}") for label, text in lines))
    if comparison.faults:
        add_case("no node is wrong", "failure", f"wrong: {', '.join(comparison.faults)}")
    else:
        is_shown = comparison.coverage.judged and not comparison.doubts and comparison.failure is None
        add_case(
            "no node is wrong", None if is_shown else "skipped", f"checked: {describe_coverage(comparison.coverage)}"
        )
    for gate in comparison.gates:
        add_case(
            f"--{gate.name}",
            None if gate.holds else "error" if gate.value is None else "failure",
            data_set.describe_gate(gate),
        )
    for name, reason in comparison.samples.unreadable.items():
        add_case(f"read {name}", "error", reason)
    return suite
