"""`onnxval repair`."""

from __future__ import annotations

from typing import Any

import click

from onnxval.cli import options
from onnxval.repairs import api


@click.command(cls=options.SeveralValues)
@click.argument("model")
@click.option("-o", "--output", required=True, type=options.OUTPUT_FILE, help="Where to write the repaired model.")
@click.option("--to", type=click.Choice(api.FORMATS), help="Convert MODEL with ONNX Runtime's tools.")
@click.option("--against", metavar="TWIN.onnx", help="Mend this float16 or int8 conversion of MODEL instead.")
@click.option(
    "--providers",
    metavar="A,B,...",
    help="MODEL runs on the first, and the repaired model must hold on the others.  [default: cpu for both]",
)
@options.input_options
@options.result_options
@options.gate_options
@click.option(
    "--max-trials",
    type=click.IntRange(1),
    default=api.MOST_TRIALS,
    show_default=True,
    help="Stop looking for fewer nodes after running so many models.",
)
@options.run_options
@click.option("--json", type=options.OUTPUT_FILE, help="Write the result as JSON.")
@click.option("-v", "--verbose", is_flag=True, help="Say what each kept node prevents.")
def repair(verbose: bool, **arguments: Any) -> None:
    """Write MODEL in float16 or int8, with the fewest nodes left in float32 for which the results hold.

    Exit codes: 0 a checked model was written, 1 there is none, 2 something could not run.
    """
    from onnxval.views.progress import progress_bar
    from onnxval.views.repair import print_repair

    with progress_bar() as progress:
        found = api.repair(**arguments, progress=progress)
    print_repair(found, verbose=verbose)
    click.get_current_context().exit(found.exit_code)
