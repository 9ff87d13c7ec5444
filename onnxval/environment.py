"""How the large libraries are imported. A variable that the user has set is kept."""

from __future__ import annotations

import ctypes
import functools
import gc
import importlib
import os
import platform
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

_RARE_COLLECTIONS = 50_000, 10, 10
# mallopt's M_MMAP_THRESHOLD, at its limit, and M_TRIM_THRESHOLD.
_MALLOC_OPTIONS = {-3: 32 << 20, -1: 128 << 20}
# For a worker's still larger tensors. glibc reads this only as a process starts.
HUGE_PAGES = {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"}


def quiet_onnxruntime() -> None:
    """ORT's telemetry would hear of the user's models, and leaves a log in the temporary folder for each process."""
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")


def has_gpu() -> bool:
    """A quick guess at an NVIDIA GPU, for deciding what to get ready before torch has been imported."""
    return os.path.exists("/dev/nvidiactl") and os.environ.get("CUDA_VISIBLE_DEVICES") not in ("", "-1")


@functools.cache
def start_gpu_meanwhile() -> None:
    """Import torch and start CUDA in a thread, while this process loads a model or waits for its workers."""

    def start() -> None:
        # The first audit meets the same failure, and reports it.
        with suppress(Exception), collector_paused():
            importlib.import_module("onnxval.numerics.device").started_device()

    if has_gpu():
        threading.Thread(target=start).start()


def tune_torch() -> None:
    # Spinning threads are many times slower beside busy providers; huge pages make large temporaries cheap.
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")


def collect_rarely() -> None:
    """For a process of our own. The collector would keep walking a graph's many long-lived objects."""
    gc.set_threshold(*_RARE_COLLECTIONS)


def reuse_freed_memory() -> None:
    """For a process of our own. Faulting in a fresh tensor's pages can take longer than the arithmetic on it."""
    if platform.libc_ver()[0] == "glibc":
        for option, size in _MALLOC_OPTIONS.items():
            ctypes.CDLL(None).mallopt(option, size)


@contextmanager
def collector_paused() -> Iterator[None]:
    """Importing torch makes many objects and no garbage, yet sets off one collection after another."""
    # Only the thread that paused it resumes it, so another must not pause it again.
    if was_enabled := gc.isenabled():
        gc.disable()
    try:
        yield
    finally:
        if gc.get_threshold() == _RARE_COLLECTIONS:
            gc.freeze()
        if was_enabled:
            gc.enable()
