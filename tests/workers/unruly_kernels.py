"""One kernel, which misbehaves as its node's `alpha` says."""

import os
import signal
import time

import torch

import onnxval

WORK, RAISE, CRASH, HANG, ALLOCATE = range(1, 6)


@onnxval.kernel("Elu")
def elu(x, *, alpha):
    print("a kernel may print")
    if alpha == RAISE:
        raise ValueError("no such mode")
    if alpha == CRASH:
        os.kill(os.getpid(), signal.SIGSEGV)
    if alpha == HANG:
        time.sleep(600)
    if alpha == ALLOCATE:
        torch.empty(2**60, dtype=torch.uint8)
    return torch.nn.functional.elu(x, alpha)
