"""The scripts that `onnxval reduce` writes import `open_provider` from here."""

from onnxval.workers import open_provider

__all__ = ["open_provider"]
