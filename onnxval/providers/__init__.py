"""The things that run a model: ONNX Runtime's execution providers, Triton, onnx.reference and recordings."""

from __future__ import annotations

import os
import threading
from collections.abc import Mapping, Sequence

from onnxval.errors import InputError
from onnxval.providers.base import Kernels, Provider, ProviderSettings, Session, Tap
from onnxval.providers.local import local_provider
from onnxval.providers.remote import RemoteProvider
from onnxval.providers.spec import ProviderSpec, parse_provider, parse_providers

__all__ = ["Provider", "ProviderSpec", "Session", "Tap", "open_provider", "parse_provider", "parse_providers"]


def open_provider(
    spec: str | ProviderSpec,
    kernels: Kernels = None,
    *,
    custom_op_libraries: Sequence[str] = (),
    timeout: float | None = None,
) -> Provider:
    """A context manager. The provider runs in a worker, unless it is a recording or its kernels are functions."""
    if timeout is not None and not 0 < timeout < threading.TIMEOUT_MAX:
        raise InputError(f"--timeout {timeout} is not a number of seconds above 0")
    parsed = parse_provider(spec) if isinstance(spec, str) else spec
    settings = ProviderSettings(kernels, tuple(map(os.path.abspath, custom_op_libraries)), timeout)
    if parsed.name == "recorded" or (parsed.name == "triton" and isinstance(kernels, Mapping)):
        return local_provider(parsed, settings)
    return RemoteProvider(parsed, settings)
