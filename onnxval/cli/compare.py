"""`onnxval compare`."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Any

import click

from onnxval.cli import options
from onnxval.files import write_text
from onnxval.report import Report


@click.command(cls=options.SeveralValues)
@click.argument("model")
@options.providers_option
@click.option("--against", metavar="OTHER.onnx", help="Make this twin (fp16, int8, re-exported) the candidate.")
@options.input_options
@options.result_options
@click.option("--exact", is_flag=True, help="Fail on any difference, even rounding.")
@click.option("--strict", is_flag=True, help="Exit with 3 if any node or sample was not judged.")
@options.inspect_option
@click.option("--repeat", type=click.IntRange(1), default=1, help="Run each provider so often, to find variation.")
@click.option("--explain/--no-explain", default=True, help="Run the experiments that confirm causes and cures.")
@options.run_options
@options.json_option
@click.option("--html", "html_file", type=options.OUTPUT_FILE, help="Write the report as one HTML page.")
@click.option("-v", "--verbose", is_flag=True, help="Add the table of nodes and every flip.")
def compare(json_file: Path | None, html_file: Path | None, verbose: bool, **arguments: Any) -> None:
    """Run MODEL on several providers and name the first divergent node."""
    from onnxval.pipeline.api import compare as run
    from onnxval.views.progress import progress_bar
    from onnxval.views.terminal import print_report

    recordings = re.findall(r"recorded:([^,]+)", arguments["providers"] or "", re.IGNORECASE)
    read = [arguments[name] for name in ("model", "against", "inputs", "kernels")]
    options.check_outputs([json_file, html_file], [*read, *recordings])
    with progress_bar() as progress:
        report = run(**arguments, picture=html_file is not None, progress=progress)
    try:
        print_report(report, verbose=verbose)
    finally:  # The files are written even if `head` has closed the pipe.
        _write(report, json_file, html_file)
    click.get_current_context().exit(report.exit_code)


def _write(report: Report, json_file: Path | None, html_file: Path | None) -> None:
    if html_file is not None:
        from onnxval.views.html import render

        write_text(html_file, render(report))
    if json_file is not None:
        for comparison in report.comparisons:
            comparison.picture = None
        write_text(json_file, report.to_json())
