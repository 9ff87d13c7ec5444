"""Two stages of work in one launch, so that the second reads from L2 what the first has only just touched.

The work falls into groups, each with its producers and its consumers. A row of the grid is one turn: one group's
producers, and an earlier group's consumers. A GPU starts programs in order, as CUB's scans also assume, so no wait can
block what it waits for. The atomics here only count: they have no part in a result.
"""

import torch
import triton
import triton.language as tl

from onnxval_ops.launch import INTERPRETED, cdiv

Grid = tuple[int, int, int]

# Each group's counter of finished producers has a cache line to itself.
SPACING = tl.constexpr(32)
_MOST_GRID_ROWS = 65535
_ZEROS_AT_ONCE = 1 << 20
_unused_zeros: dict[torch.cuda.Stream, torch.Tensor] = {}


def grid(programs: int, turns: int) -> Grid:
    """So many programs in each turn. It may have a few spare turns."""
    layers = cdiv(turns, _MOST_GRID_ROWS)
    return programs, cdiv(turns, layers), layers


def schedule(
    groups: int, producers: int, consumers: int, lag: int, stride: int, device: torch.device
) -> tuple[Grid, tuple]:
    """The grid, and the programs' argument. A group's consumers start `lag` turns late, so that few have to wait.

    Every `stride`th program of a turn produces, until there are enough. Together, they would all wait for memory.
    """
    # The interpreter goes through the grid column by column, so its producers must all come first.
    lag, stride = min(max(lag, 1), groups), 1 if INTERPRETED else min(stride, (producers + consumers) // producers)
    plan = _zeros(groups * SPACING.value, device), groups, producers, lag, tl.constexpr(stride)
    return grid(producers + consumers, groups + lag), plan


def _zeros(count: int, device: torch.device) -> torch.Tensor:
    """Clearing counters takes a launch of its own, so one serves many calls. A CUDA graph must clear its own."""
    # Capture can be asked about only on the current device.
    if device.type != "cuda" or device.index != torch.cuda.current_device() or torch.cuda.is_current_stream_capturing():
        return torch.zeros(count, dtype=torch.int32, device=device)
    stream = torch.cuda.current_stream(device)
    zeros = _unused_zeros.pop(stream, None)
    if zeros is None or len(zeros) < count:
        zeros = torch.zeros(max(count, _ZEROS_AT_ONCE), dtype=torch.int32, device=device)
    _unused_zeros[stream] = zeros[count:]
    return zeros


@triton.jit
def turn() -> tl.tensor:
    return tl.program_id(2) * tl.num_programs(1) + tl.program_id(1)


@triton.jit
def assignment(plan: tl.tuple) -> tl.tuple:
    """Whether this program produces, whether it consumes, its group, and its number among those that do the same."""
    _, groups, producers, lag, stride = plan
    place = tl.program_id(0)
    earlier_producers = tl.minimum(tl.cdiv(place, stride), producers)
    produces = (place % stride == 0) & (earlier_producers < producers)
    group = tl.where(produces, turn(), turn() - lag)
    exists = (group >= 0) & (group < groups)
    number = tl.where(produces, earlier_producers, place - earlier_producers)
    return exists & produces, exists & ~produces, group, number


@triton.jit
def announce(plan: tl.tuple, group: tl.tensor) -> None:
    tl.debug_barrier()  # one thread speaks for the stores of all
    tl.atomic_add(plan[0] + group.to(tl.int64) * SPACING, 1, sem="release")


@triton.jit
def await_producers(plan: tl.tuple, group: tl.tensor) -> None:
    """Without a plan there is only one stage."""
    if plan is not None:
        finished = 0
        while finished < plan[2]:
            finished = tl.atomic_add(plan[0] + group.to(tl.int64) * SPACING, 0, sem="acquire")
