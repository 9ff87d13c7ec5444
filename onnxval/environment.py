"""Defaults for libraries that read the environment when they are imported. A value that the user set is kept."""

from __future__ import annotations

import os


def quiet_onnxruntime() -> None:
    """ORT's telemetry would hear of the user's models, and leaves a log in the temporary folder for each process."""
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")


def tune_torch() -> None:
    # Spinning threads are many times slower beside busy providers; huge pages make large temporaries cheap.
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
