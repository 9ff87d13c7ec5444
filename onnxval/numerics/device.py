"""The device on which the oracle and the statistics run."""

from __future__ import annotations

import functools
import os
import threading

import torch

from onnxval.errors import InputError
from onnxval.numerics.screening import fused_kernel

_STARTING = threading.Lock()


@functools.cache
def judging_device() -> str:
    """The GPU if there is one, unless ONNXVAL_ORACLE_DEVICE says otherwise."""
    device = os.environ.get("ONNXVAL_ORACLE_DEVICE") or ("cuda" if torch.cuda.is_available() else "cpu")
    if device not in ("cpu", "cuda") or (device == "cuda" and not torch.cuda.is_available()):
        raise InputError(f"ONNXVAL_ORACLE_DEVICE={device} cannot be used: give cpu or, where torch has a GPU, cuda")
    return device


def started_device() -> str:
    """The judging device, with the libraries and kernels loaded that every audit needs. That takes a second or two."""
    with _STARTING:
        return _start()


@functools.cache
def _start() -> str:
    if judging_device() == "cuda":
        for dtype in (torch.float32, torch.float64):
            probe = torch.ones(2, 2, device="cuda", dtype=dtype)
            (probe @ probe).abs_().sum().item()
        fused_kernel()
    return judging_device()
