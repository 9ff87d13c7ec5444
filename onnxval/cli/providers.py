"""`onnxval providers`."""

from __future__ import annotations

import click

from onnxval.views.text import fold

_INDENT = 16


@click.command()
def providers() -> None:
    """Show which providers work here and, for the others, why not."""
    from onnxval.runtimes.registry import installed_providers
    from onnxval.workers.availability import check_providers

    for found in check_providers(installed_providers()):
        state = click.style("no ", fg="red") if found.problem else click.style("yes", fg="green")
        details = ", ".join(value if key == "device" else f"{key} {value}" for key, value in found.info.items())
        first, *remedies = (found.problem or details).split("; ")
        for line in f"{found.name:<10} {state}  {first}", *(" " * _INDENT + remedy for remedy in remedies):
            click.echo(fold(line, _INDENT))
