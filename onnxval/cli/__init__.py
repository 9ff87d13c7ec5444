"""The `onnxval` command."""

from __future__ import annotations

import importlib
import io
import os
import sys
from typing import Any

import click

from onnxval.cli.signals import interruptible
from onnxval.errors import OnnxvalError
from onnxval.views.text import fold, plain

# Each is the function of that name in the module of that name.
_COMMANDS = ("compare", "repair", "reduce", "record", "ops", "preprocess", "providers", "build", "demo")
_CANNOT_RUN, _INTERRUPTED, _PIPE_CLOSED = 2, 130, 141


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        return getattr(importlib.import_module(f"{__name__}.{cmd_name}"), cmd_name) if cmd_name in _COMMANDS else None

    def invoke(self, ctx: click.Context) -> Any:
        """Exit 1 means that results differ, so nothing else may end with it, not even a bug of our own."""
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(errors="backslashreplace")
        try:
            with interruptible():
                return super().invoke(ctx)
        except (click.ClickException, click.exceptions.Exit):
            raise
        except KeyboardInterrupt:
            click.echo("onnxval: interrupted", err=True)
            ctx.exit(_INTERRUPTED)
        except (Exception, SystemExit) as error:
            if isinstance(error, BrokenPipeError) or isinstance(error.__context__, BrokenPipeError):
                os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # or Python's last flush would fail too
                ctx.exit(_PIPE_CLOSED)
            if os.environ.get("ONNXVAL_DEBUG"):
                sys.excepthook(type(error), error, error.__traceback__)
            click.echo(fold(f"onnxval: {plain(_message(error))}"), err=True)
            ctx.exit(_CANNOT_RUN)


def _message(error: BaseException) -> str:
    if isinstance(error, OnnxvalError | OSError):
        return str(error)
    if isinstance(error, MemoryError) or "out of memory" in str(error):
        return "ran out of memory: try a smaller --memory or smaller inputs"
    return f"internal error, {type(error).__name__}: {error} (ONNXVAL_DEBUG=1 shows where)"


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(package_name="onnxval")
def main() -> None:
    """Check that an ONNX model keeps its results on another runtime, or after an export or a conversion.

    If it does not, find the node where that starts, why, and what cures it. Start with `onnxval demo`.

    Exit codes: 0 the results hold, 1 they do not or a node is wrong, 2 something could not run, 3 nothing was compared.
    """
