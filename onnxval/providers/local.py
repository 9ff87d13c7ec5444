"""Choosing the class that runs a provider in this process."""

from __future__ import annotations

import contextlib
import importlib
from collections.abc import Callable

from onnxval.providers.base import Provider, ProviderSettings
from onnxval.providers.spec import ProviderSpec


def import_libraries(name: str) -> None:
    """Get ahead with what `local_provider` will need. If that fails, it fails again there, and is explained."""
    with contextlib.suppress(Exception):
        importlib.import_module(f"onnxval.providers.{name if name in ('triton', 'reference') else 'ort.session'}")


def local_provider(
    spec: ProviderSpec, settings: ProviderSettings, on_node: Callable[[str], None] = lambda node: None
) -> Provider:
    """Imports only the libraries of the one provider. `on_node` hears of each node before it runs, where known."""
    if spec.name == "triton":
        from onnxval.providers.triton import TritonProvider

        return TritonProvider(spec, settings, on_node)
    if spec.name == "reference":
        from onnxval.providers.reference import ReferenceProvider

        return ReferenceProvider(spec, settings, on_node)
    if spec.name == "recorded":
        from onnxval.providers.recorded import RecordedProvider

        return RecordedProvider(spec, settings)
    from onnxval.providers.ort.provider import OrtProvider

    return OrtProvider(spec, settings, on_node)
