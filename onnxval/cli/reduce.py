"""`onnxval reduce`."""

from __future__ import annotations

from typing import Any

import click

from onnxval.cli import options
from onnxval.reduction.result import NothingToReduce
from onnxval.views.text import plain

_NOTHING_TO_REDUCE = 3


@click.command(cls=options.SeveralValues)
@click.argument("model")
@click.option("-o", "--output", required=True, metavar="FOLDER", help="A new folder, or an earlier reduction.")
@options.providers_option
@click.option("--against", metavar="OTHER.onnx", help="Reduce to the node that differs in this copy of MODEL.")
@options.input_options
@options.result_options
@click.option("--exact", is_flag=True, help="Reduce any difference, even rounding.")
@options.inspect_option
@click.option("--repeat", type=click.IntRange(1), default=1, help="Run each provider so often, to find variation.")
@options.run_options
def reduce(**arguments: Any) -> None:
    """Cut the first divergent node out of MODEL as a small reproducer.

    Exit codes: 0 it was written, 2 it could not be made, 3 there is nothing to reduce.
    """
    from onnxval.reduction.api import reduce as run
    from onnxval.views.progress import progress_bar
    from onnxval.views.reduction import print_reduction

    try:
        with progress_bar() as progress:
            reduction = run(**arguments, progress=progress)
    except NothingToReduce as reason:
        click.echo(plain(reason))
        click.get_current_context().exit(_NOTHING_TO_REDUCE)
    print_reduction(reduction)
