"""Where a user's fused kernel is allowed more, and where less, than each node's allowance carried through the next."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import torch

from onnxval.arithmetic import PLAIN, Arithmetic
from onnxval.audit.own_error import input_estimates
from onnxval.audit.steps import Step
from onnxval.numerics.difference import is_float
from onnxval.ops import Trait, op_of, oracle
from onnxval.ops.core.call import distance
from onnxval.ops.core.estimates import UNIT, Estimate

# A kernel may compute (x - mean) / std as x * a + b. It is then right for operands that are this many roundings off.
_FOLDING_UNITS = 4
_RANDOM_DRAWS = 4
# A right kernel stays under half of each node's allowance, and the draws use all of it, so this leaves a factor of 4.
_MARGIN = 2


def admit_folding(members: Sequence[Step]) -> None:
    """Give the region's additions and multiplications their estimates, ahead of the oracle's own."""
    for step in members:
        if _may_be_folded(step) and PLAIN not in step.estimates:
            step.estimates[PLAIN] = _estimate(step, input_estimates(step), PLAIN)


def _may_be_folded(step: Step) -> bool:
    return op_of(step.node).has(Trait.FOLDS_INTO_WEIGHTS) and not step.constant


def _estimate(step: Step, inputs: Sequence[Estimate | None], arithmetic: Arithmetic) -> list[Estimate]:
    def loosened(item: Estimate | None) -> Estimate | None:
        if item is None or not item.is_exact or not is_float(item.held) or not _may_be_folded(step):
            return item
        return replace(item, relative=_FOLDING_UNITS * (2.0**-53 if item.held.dtype == torch.float64 else UNIT))

    return oracle.estimate(step.node, [loosened(item) for item in inputs], arithmetic)


def sampled_estimates(members: Sequence[Step], arithmetic: Arithmetic) -> Iterator[list[Estimate]]:
    """The last step's estimates, with allowances from runs in which each node errs by all of its own allowance.

    The carried allowance supposes that every error has the worst sign at every product, which after a few products
    admits anything. Each run widens what is yielded, so a result that meets one needs no more of them.
    """
    carried = members[-1].estimates[arithmetic]
    moves: dict[int, torch.Tensor] = {}
    generator = torch.Generator(members[-1].device).manual_seed(0)
    # Errors may fall at random, or all the same way: upwards, or away from zero.
    for signs in [*[lambda x: _random_signs(x, generator)] * _RANDOM_DRAWS, torch.ones_like, torch.sign]:
        disturbed: dict[Step, list[Estimate]] = {}
        for step in members:
            disturbed[step] = [_moved(each, signs) for each in _own_estimates(step, disturbed, arithmetic)]
        for position, (exact, moved) in enumerate(zip(carried, disturbed[members[-1]], strict=True)):
            if is_float(exact.held) and exact.held.shape == moved.held.shape:
                move = distance(exact.held, moved.held).nan_to_num_(torch.inf, torch.inf)
                moves[position] = torch.maximum(move, moves.get(position, move))
        yield [_narrowed(each, moves[i]) if i in moves else each for i, each in enumerate(carried)]


def _own_estimates(step: Step, disturbed: dict[Step, list[Estimate]], arithmetic: Arithmetic) -> list[Estimate]:
    inputs = input_estimates(step, arithmetic)
    if all(item is None or item.is_exact for item in inputs):
        return step.estimates[arithmetic]
    for position, slot in enumerate(step.inputs):
        if slot is not None and slot.source is not None:
            inputs[position] = disturbed[slot.source][slot.position]
    return _estimate(step, inputs, arithmetic)


def _random_signs(like: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
    return torch.empty_like(like).bernoulli_(generator=generator).mul_(2).sub_(1)


def _moved(estimate: Estimate, signs: Callable[[torch.Tensor], torch.Tensor]) -> Estimate:
    if estimate.is_exact or not is_float(estimate.held):
        return Estimate(estimate.held, estimate.dtype)
    return Estimate(estimate.held + estimate.bound().nan_to_num(0, 0) * signs(estimate.held), estimate.dtype)


def _narrowed(estimate: Estimate, move: torch.Tensor) -> Estimate:
    """In a few draws an element may by chance hardly move, so each is also allowed the mean move."""
    spread = (move + move.nan_to_num(0, 0).mean()) * _MARGIN
    return replace(estimate, spread=torch.fmin(spread, estimate.bound()), relative=0.0, floor=0.0)
