"""`onnxval providers`."""

from __future__ import annotations

import importlib.util

import click


@click.command()
def providers() -> None:
    """Show which providers work here and, for the others, why not."""
    from onnxval.providers.availability import DEFAULT_PROVIDERS, check_providers

    names = [*DEFAULT_PROVIDERS, "reference"]
    if importlib.util.find_spec("onnxruntime"):
        import onnxruntime

        offered = (name.lower().removesuffix("executionprovider") for name in onnxruntime.get_available_providers())
        # Azure's provider calls remote endpoints, and runs no ordinary node.
        names += [name for name in offered if name not in (*names, "azure")]
    for found in check_providers(names):
        state = click.style("no ", fg="red") if found.problem else click.style("yes", fg="green")
        details = ", ".join(value if key == "device" else f"{key} {value}" for key, value in found.info.items())
        click.echo(f"{found.name:<10} {state}  {found.problem or details}")
