"""Writing a report to the files that were asked for."""

from __future__ import annotations

import dataclasses
import pkgutil
from collections.abc import Mapping
from pathlib import Path

from onnxval.errors import InputError
from onnxval.files import write_text
from onnxval.report import Report


def save_report(report: Report, files: Mapping[str, Path]) -> None:
    """`files` go by their format. One that cannot be written does not cost the others."""
    errors = []
    for name, file in files.items():
        render = _as_json if name == "json" else pkgutil.resolve_name(f"onnxval.views.{name}:render")
        try:
            write_text(file, render(report))
        except InputError as error:
            errors.append(error)
    if errors:
        raise errors[0]


def _as_json(report: Report) -> str:
    """Pictures are for the page."""
    comparisons = [
        dataclasses.replace(
            each,
            picture=None,
            changed_samples=[
                dataclasses.replace(sample, picture=None, unchanged=[]) for sample in each.changed_samples
            ],
        )
        for each in report.comparisons
    ]
    return dataclasses.replace(report, comparisons=comparisons).to_json()
