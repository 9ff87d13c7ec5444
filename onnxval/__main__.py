"""The `onnxval` program: the command, and then a quick end."""

from __future__ import annotations

import atexit
import contextlib
import os
import sys

from onnxval.cli import main
from onnxval.environment import collect_rarely, reuse_freed_memory
from onnxval.load.user_code import has_run_any


def run() -> None:
    """Python would spend most of a second taking torch's objects apart. Only a user's open files could need that."""
    collect_rarely()
    reuse_freed_memory()
    try:
        main(prog_name="onnxval")
    except SystemExit as ending:
        if isinstance(ending.code, int) and not has_run_any() and not os.environ.get("ONNXVAL_DEBUG"):
            with contextlib.suppress(OSError, AttributeError):
                sys.stdout.flush()
                sys.stderr.flush()
                atexit._run_exitfuncs()
                os._exit(ending.code)
        raise


if __name__ == "__main__":
    run()
