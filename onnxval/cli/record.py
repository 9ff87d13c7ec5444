"""`onnxval record`."""

from __future__ import annotations

import shlex
from pathlib import Path
from typing import Any

import click

from onnxval.cli import options
from onnxval.views.text import as_argument, plain


@click.command(cls=options.SeveralValues)
@click.argument("model")
@click.option("--provider", "--providers", "provider", default="cpu", show_default=True, help="What to run it on.")
@click.option("-o", "--output", required=True, type=options.OUTPUT_FILE, help="The recording to write.")
@click.option("--outputs-only", is_flag=True, help="Leave out intermediate tensors: smaller, but nodes go unjudged.")
@options.input_options
@options.run_options
def record(output: Path, **arguments: Any) -> None:
    """Save a provider's run, to compare later as recorded:PATH."""
    from onnxval.pipeline.record import record as run
    from onnxval.views.progress import progress_bar

    with progress_bar() as progress:
        count = run(output=output, **arguments, progress=progress)
    click.echo(plain(f"{output}: {count} sample{'s' * (count != 1)}, {output.stat().st_size / 1e6:,.1f} MB"))
    command = ["onnxval", "compare", as_argument(arguments["model"]), "--providers", f"cpu,recorded:{output}"]
    command += [word for file in arguments["custom_op_libraries"] for word in ("--custom-op-library", file)]
    click.echo(plain(f"judge it with: {shlex.join(command)}"))
