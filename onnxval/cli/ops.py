"""`onnxval ops`."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import click

from onnxval.cli import options
from onnxval.files import write_text


@click.command()
@click.argument("selectors", nargs=-1, metavar="[OP[/CASE]]...")
@options.providers_option
@options.kernels_option
@click.option("--random", type=click.IntRange(0), default=0, metavar="N", help="Add N generated cases per operator.")
@click.option("--seed", type=click.IntRange(0), default=0, show_default=True, help="The first generated case's seed.")
@click.option("--exact", is_flag=True, help="Fail on any difference, even rounding.")
@click.option("--timeout", type=click.FloatRange(0, min_open=True), metavar="SECONDS", help="For each provider call.")
@click.option("--list", "only_list", is_flag=True, help="Print the names of the cases, and run nothing.")
@options.json_option
@click.option("-v", "--verbose", is_flag=True, help="List every case, not only those that fail.")
def ops(selectors: tuple[str, ...], only_list: bool, json_file: Path | None, verbose: bool, **arguments: Any) -> None:
    """Run operators' edge cases on several providers.

    Name operators (RoiAlign), cases (Resize/linear-double) or patterns ('Resize/cubic-*'). Without any, it runs the
    operators that --kernels replaces, or else all.
    """
    from onnxval.sweeps.cases import select_cases
    from onnxval.sweeps.kernel_cases import kernel_cases
    from onnxval.sweeps.sweep import default_selectors, sweep
    from onnxval.views.matrix import render_matrix
    from onnxval.views.progress import progress_bar

    if only_list:
        given = None if selectors or arguments["kernels"] is None else kernel_cases(arguments["kernels"])
        cases = select_cases(selectors or default_selectors(given), arguments["random"], arguments["seed"])
        click.echo("\n".join(case.id for case in cases))
        return
    options.check_outputs([json_file], [arguments["kernels"]])
    with progress_bar() as progress:
        report = sweep(selectors, **arguments, progress=progress)
    click.echo(render_matrix(report, verbose))
    if json_file is not None:
        write_text(json_file, report.to_json())
    click.get_current_context().exit(report.exit_code)
