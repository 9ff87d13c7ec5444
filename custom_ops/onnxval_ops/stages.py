"""Two stages of work in one launch, so that the second reads from L2 what the first has only just touched.

The work falls into groups, each with its producers and its consumers. Programs are numbered so that a consumer waits
only for earlier ones. A GPU starts programs in order, as CUB's scans also assume, so no wait can block what it waits
for. The atomics here only count: they have no part in a result.
"""

import torch
import triton
import triton.language as tl

from onnxval_ops.launch import cdiv


def schedule(groups: int, producers: int, consumers: int, lag: int, device: torch.device) -> tuple[int, tuple]:
    """How many programs to launch, and their argument. `lag` consumers are held back, so that few have to wait."""
    lag = min(lag, groups * consumers)
    programs = cdiv(groups * consumers + lag, consumers) * producers + groups * consumers + lag
    finished = torch.zeros(groups, dtype=torch.int32, device=device)
    return programs, (finished, groups, producers, consumers, lag)


@triton.jit
def assignment(plan: tl.tuple) -> tl.tuple:
    """Whether this program produces, whether it consumes, and its number among all those that do the same."""
    _, groups, producers, consumers, lag = plan
    turn, place = tl.program_id(0) // (producers + consumers), tl.program_id(0) % (producers + consumers)
    is_early = place < producers
    number = tl.where(is_early, turn * producers + place, turn * consumers + place - producers - lag)
    return is_early & (turn < groups), (place >= producers) & (number >= 0), number


@triton.jit
def announce(plan: tl.tuple, producer: tl.tensor) -> None:
    tl.debug_barrier()  # one thread speaks for the stores of all
    tl.atomic_add(plan[0] + producer // plan[2], 1, sem="release")


@triton.jit
def await_producers(plan: tl.tuple, consumer: tl.tensor) -> None:
    """Without a plan there is only one stage."""
    if plan is not None:
        finished = 0
        while finished < plan[2]:
            finished = tl.atomic_add(plan[0] + consumer // plan[3], 0, sem="acquire")
