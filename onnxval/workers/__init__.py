"""Running each provider in a process of its own, so that its crash or hang costs only that provider."""

from __future__ import annotations

import threading
from collections.abc import Sequence

from onnxval.errors import InputError
from onnxval.runtimes import Kernels, Provider, Runtime, parse_provider
from onnxval.workers.remote import RemoteProvider


def open_provider(
    provider: str | Runtime,
    kernels: Kernels = None,
    *,
    custom_op_libraries: Sequence[str] = (),
    timeout: float | None = None,
) -> Provider:
    """A context manager. The provider runs in a worker, unless it is a recording or its kernels are functions."""
    if timeout is not None and not 0 < timeout < threading.TIMEOUT_MAX:
        raise InputError(f"--timeout {timeout} is not a number of seconds above 0")
    runtime = parse_provider(provider, kernels, custom_op_libraries) if isinstance(provider, str) else provider
    return RemoteProvider(runtime, timeout) if runtime.needs_worker else Provider(runtime)
