"""`onnxval compare`."""

from __future__ import annotations

from typing import Any

import click

from onnxval.cli import options


@click.command(cls=options.SeveralValues)
@click.argument("model")
@options.providers_option
@click.option("--against", metavar="OTHER.onnx", help="Compare MODEL with this float16, int8 or re-exported copy.")
@click.option("--source", metavar="FILE.py:FUNCTION", help="Make the PyTorch module that this returns the reference.")
@options.input_options
@options.result_options
@click.option("--exact", is_flag=True, help="Fail on any difference, even rounding.")
@click.option("--strict", is_flag=True, help="Exit with 3 if any node or sample was not judged.")
@options.inspect_option
@click.option("--repeat", type=click.IntRange(1), default=1, help="Run each provider so often, to find variation.")
@click.option("--explain/--no-explain", default=True, help="Run the experiments that confirm causes and cures.")
@options.run_options
@options.gate_options
@click.option("--checkpoint", metavar="FOLDER", help="Save each sample's findings there, and resume from them.")
@click.option("--cluster", metavar="ADDRESS", help="Spread the samples over a Ray cluster: HOST:PORT, auto or local.")
@click.option("--json", type=options.OUTPUT_FILE, help="Write the report as JSON.")
@click.option("--html", type=options.OUTPUT_FILE, help="Write the report as one HTML page.")
@click.option("--junit", type=options.OUTPUT_FILE, help="Write JUnit XML, for CI.")
@click.option("--markdown", type=options.OUTPUT_FILE, help="Write Markdown, for a pull request's comment.")
@click.option("-v", "--verbose", is_flag=True, help="Add the table of nodes and every flip.")
def compare(verbose: bool, **arguments: Any) -> None:
    """Run MODEL on several providers, and say whether its results change, where and why."""
    from onnxval.pipeline.comparing import comparing
    from onnxval.pipeline.request import Request
    from onnxval.views.progress import progress_bar
    from onnxval.views.saving import save_report
    from onnxval.views.terminal import print_report

    with progress_bar() as progress:
        request = Request(**arguments, allow_flips=False, picture=False, progress=progress)
        with comparing(request) as compared:
            report = compared.report
    try:
        print_report(report, verbose=verbose)
    finally:  # The files are written even if `head` has closed the pipe.
        save_report(report, request.outputs)
    click.get_current_context().exit(report.exit_code)
