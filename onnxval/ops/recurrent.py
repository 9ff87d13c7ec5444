"""RNN, GRU and LSTM.

A worst-case bound on the hidden state grows exponentially with the sequence. So each step is judged from the state that
the provider itself gave for the step before. Where it gives only the last state, the bound is found by experiment: from
runs whose states are disturbed, at every step, by as much as that step allows.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, TypeAlias

import torch
from torch import Tensor

from onnxval.arithmetic import Arithmetic
from onnxval.numerics.difference import is_float
from onnxval.ops import activations as functions
from onnxval.ops.composite import Bounded, composite, is_vacuous, joined, run_bounded
from onnxval.ops.core.call import Call
from onnxval.ops.core.element_types import require
from onnxval.ops.core.estimates import Estimate
from onnxval.ops.core.record import MICROSOFT, Op, Trait

_DISTURBED_RUNS = 8
_DISTURBANCE_MARGIN = 2
# Six standard deviations of the difference of two uniform errors, in quantization steps.
_INT8_NOISE = 6 / math.sqrt(6)
# Each activation, with the defaults of those of alpha and beta that it takes.
_ACTIVATIONS: dict[str, tuple[Callable[..., Tensor], dict[str, float | None]]] = {
    "relu": (torch.relu, {}),
    "tanh": (torch.tanh, {}),
    "sigmoid": (torch.sigmoid, {}),
    "softsign": (functions.softsign, {}),
    "softplus": (functions.softplus, {}),
    "leakyrelu": (functions.leaky_relu, {"alpha": 0.01}),
    "elu": (functions.elu, {"alpha": 1.0}),
    "hardsigmoid": (functions.hard_sigmoid, {"alpha": 0.2, "beta": 0.5}),
    "thresholdedrelu": (lambda x, alpha: torch.where(x > alpha, x, 0), {"alpha": 1.0}),
    "affine": (lambda x, alpha, beta: alpha * x + beta, {"alpha": None, "beta": None}),
    "scaledtanh": (lambda x, alpha, beta: alpha * (beta * x).tanh(), {"alpha": None, "beta": None}),
}


@dataclass
class Direction:
    """The weights of one direction, transposed for `x @ w`."""

    w: Bounded
    r: Bounded
    w_bias: Bounded
    r_bias: Bounded
    peepholes: Bounded | None
    activations: Sequence[Callable[[Tensor], Tensor]]
    clip: float | None
    product: Callable[[Bounded, Bounded], Bounded]
    options: dict[str, Any] = field(default_factory=dict)

    @functools.cached_property
    def gates_and_candidate(self) -> list[Bounded]:
        """A GRU's recurrent weights and then their biases, each as its two gates and the rest."""
        return [part for each in (self.r, self.r_bias) for part in each.split([2 * self.r.shape[0], self.r.shape[0]])]

    def gate(self, position: int, x: Bounded) -> Bounded:
        function, clip = self.activations[position], self.clip
        return x.monotonic(function if clip is None else lambda x: function(x.clamp(-clip, clip)))


# From the input's share of the gates, the hidden state and the cell state, to the next two states.
Cell: TypeAlias = Callable[[Direction, Bounded, Bounded, Bounded], tuple[Bounded, Bounded]]


def _rnn_cell(weights: Direction, x: Bounded, h: Bounded, c: Bounded) -> tuple[Bounded, Bounded]:
    return weights.gate(0, x + h @ weights.r + weights.r_bias), c


def _gru_cell(weights: Direction, x: Bounded, h: Bounded, c: Bounded) -> tuple[Bounded, Bounded]:
    x_gates, x_new = x.split([2 * h.shape[-1], h.shape[-1]])
    r_gates, r_new, b_gates, b_new = weights.gates_and_candidate
    update, reset = weights.gate(0, x_gates + h @ r_gates + b_gates).split(2)
    recalled = (
        reset * (h @ r_new + b_new) if weights.options.get("linear_before_reset") else (reset * h) @ r_new + b_new
    )
    return (h.exact(1.0) - update) * weights.gate(1, x_new + recalled) + update * h, c


def _lstm_cell(weights: Direction, x: Bounded, h: Bounded, c: Bounded) -> tuple[Bounded, Bounded]:
    entry, output, forget, new = (x + weights.product(h, weights.r) + weights.r_bias).split(4)
    to_entry, to_output, to_forget = weights.peepholes.split(3) if weights.peepholes else (None, None, None)
    entry = weights.gate(0, entry + (to_entry and to_entry * c))
    if weights.options.get("input_forget"):
        forget = h.exact(1.0) - entry
    else:
        forget = weights.gate(0, forget + (to_forget and to_forget * c))
    c = forget * c + entry * weights.gate(1, new)
    output = weights.gate(0, output + (to_output and to_output * c))
    return output * (
        weights.gate(2, c) if weights.options.get("clips_cell", True) else c.monotonic(weights.activations[2])
    ), c


def _kept(is_running: Tensor, new: Bounded, old: Bounded) -> Bounded:
    error = None if new.call is None else torch.where(is_running, new.bound, old.bound)
    return Bounded(torch.where(is_running, new.value, old.value), error, new.call)


def _disturbed(h: Bounded, steady: Tensor, generator: torch.Generator) -> Bounded:
    """Run 0 stays exact. Half of the others err in the same direction at every step, as an approximated tanh does."""
    signs = torch.randn(steady.shape, generator=generator, device=steady.device).sign_()
    signs[1::2], signs[0] = steady[1::2], 0
    return Bounded(h.value + signs * h.bound, None, h.call)


def _enveloped(x: Bounded) -> Bounded:
    """Run 0, with a bound that holds the other runs."""
    reach = (x.value - x.value[0]).abs_().amax(0).mul_(_DISTURBANCE_MARGIN)
    return Bounded(x.value[:1], reach + x.bound[:1], x.call)


def _unroll(
    cell: Cell,
    weights: Direction,
    x: Bounded,
    h: Bounded,
    c: Bounded,
    running: Tensor,
    order: range,
    seen: Bounded | None,
) -> tuple[Bounded, Bounded, Bounded]:
    """All hidden states, the last one and the last cell state. States have a first axis for the runs."""
    shares = weights.product(x.moved(lambda x: x.flatten(0, 1)), weights.w) + weights.w_bias
    shares = shares.moved(lambda shares: shares.unflatten(0, x.shape[:2]))
    is_disturbed = x.call is not None and seen is None
    generator = torch.Generator(x.value.device).manual_seed(0)
    steady = torch.randn(1 + _DISTURBED_RUNS, *h.shape, generator=generator, device=x.value.device).sign_()
    h, c = (state.moved(lambda s: s.expand(len(steady) if is_disturbed else 1, *s.shape)) for state in (h, c))
    zero, last, states = h.exact(0.0), h[:1], {}
    for time in order:
        new_h, new_c = cell(weights, shares[time], h, c)
        state = _enveloped(new_h) if is_disturbed else new_h
        states[time], last = _kept(running[time], state, zero), _kept(running[time], state, last)
        if x.call is not None:
            new_h = _disturbed(new_h, steady, generator) if seen is None else seen[time][None]
        h, c = _kept(running[time], new_h, h), _kept(running[time], new_c, c)
    return joined([states[time] for time in sorted(states)], 0), last, _enveloped(c) if is_disturbed else c


def _activations(names: Sequence[str], alphas: Sequence[float], betas: Sequence[float]) -> list[Callable[..., Tensor]]:
    given = {"alpha": iter(alphas), "beta": iter(betas)}
    chosen: list[Callable[..., Tensor]] = []
    for name in names:
        require(name.lower() in _ACTIVATIONS, f"the activation {name}")
        function, defaults = _ACTIVATIONS[name.lower()]
        parameters = {key: next(given[key], default) for key, default in defaults.items()}
        require(None not in parameters.values(), f"{name} without its parameters, for which ONNX has no defaults")
        chosen.append(partial(function, **parameters))
    return chosen


def _swapped(x: Any) -> Any:
    return x and x.moved(lambda x: x.transpose(0, 1))


def _recurrence(
    cell: Cell,
    usual: Sequence[str],
    x: Bounded,
    w: Bounded,
    r: Bounded,
    b: Bounded | None = None,
    lengths: Tensor | None = None,
    initial_h: Bounded | None = None,
    initial_c: Bounded | None = None,
    peepholes: Bounded | None = None,
    *,
    activation_alpha: Sequence[float] = (),
    activation_beta: Sequence[float] = (),
    activations: Sequence[str] = (),
    clip: float | None = None,
    direction: str = "forward",
    hidden_size: int = 0,
    layout: int = 0,
    product: Callable[[Bounded, Bounded], Bounded] = Bounded.__matmul__,
    seen: Bounded | None = None,
    **options: Any,
) -> tuple[Bounded, ...]:
    """`seen` is the provider's own first output."""
    require(
        options.keys() <= {"input_forget", "linear_before_reset", "clips_cell"}, f"the attributes {sorted(options)}"
    )
    require(x.value.numel(), "an empty sequence or batch")
    if layout:
        x, initial_h, initial_c = _swapped(x), _swapped(initial_h), _swapped(initial_c)
        seen = seen and seen.moved(lambda y: y.movedim(0, 2))
    (steps, batch, _), (directions, gates, size) = x.shape, r.shape
    chosen = _activations(activations or [*usual] * directions, activation_alpha, activation_beta)
    times = torch.arange(steps, device=x.value.device)[:, None, None]
    running = times < (steps if lengths is None else lengths[:, None])
    zeros = x.exact(torch.zeros(directions, batch, size))
    b = b or x.exact(torch.zeros(directions, 2 * gates))
    results = []
    for side in range(directions):
        matrices = w[side].moved(lambda x: x.T), r[side].moved(lambda x: x.T)
        own = chosen[side * len(usual) :]
        weights = Direction(*matrices, *b[side].split(2), peepholes and peepholes[side], own, clip, product, options)  # type: ignore[call-arg,arg-type]
        order = range(steps)[:: -1 if side or direction == "reverse" else 1]
        states = (initial_h or zeros)[side], (initial_c or zeros)[side]
        y, h, c = _unroll(cell, weights, x, *states, running, order, seen and seen[:, side])
        # A row of length 0 ends in zeros, whatever it began with.
        results.append([y[:, None], *(_kept(running[0], state, x.exact(0.0)) for state in (h, c))])
    y, h, c = (joined(parts, axis) for parts, axis in zip(zip(*results, strict=True), (1, 0, 0), strict=True))
    if layout:
        return y.moved(lambda y: y.movedim(2, 0)), _swapped(h), _swapped(c)
    return y, h, c


rnn = partial(_recurrence, _rnn_cell, ("Tanh",))
gru = partial(_recurrence, _gru_cell, ("Sigmoid", "Tanh"))
lstm = partial(_recurrence, _lstm_cell, ("Sigmoid", "Tanh", "Tanh"))


def _quantized_product(x: Bounded, w: Bounded) -> Bounded:
    """x is first rounded to 256 levels between its extremes, as by DynamicQuantizeLinear."""
    low, high = x.value.amin((-2, -1), keepdim=True).clamp(max=0), x.value.amax((-2, -1), keepdim=True).clamp(min=0)
    step = torch.where(low == high, 1, (high - low) / 255)

    def rounded(nudge: Tensor | float) -> Tensor:
        zero_point = (-low / step + nudge).round()
        return ((x.value / step + nudge).round() + zero_point).clamp(0, 255).sub_(zero_point).mul_(step)

    value = rounded(0.0)
    if x.call is None:
        return Bounded(value @ w.value)
    # In steps: what rounding, and the allowance of x and so of its extremes, may add on the way to a tie.
    slack = 255 * x.call.units(8) + 3 * x.bound.amax((-2, -1), keepdim=True) / step
    jumps = torch.maximum((rounded(slack) - value).abs_(), (rounded(-slack) - value).abs_())
    y = Bounded(value, jumps + 2 * x.bound.amax(), x.call) @ w
    if not x.call.arithmetic.low_precision:
        return y
    # Threads that share a batch each find the extremes of their own rows.
    return replace(y, error=y.bound + _INT8_NOISE * step * w.value.square().sum(0).sqrt())


def quantized_lstm(x: Bounded, *inputs: Any, **attributes: Any) -> tuple[Bounded, ...]:
    """The weights come transposed. Their scales and zero points follow the inputs of LSTM."""

    def real(levels: Bounded, scale: Bounded, zero_point: Bounded) -> Bounded:
        scales, zero_points = (each.value.reshape(levels.shape[0], -1, 1) for each in (scale, zero_point))
        return x.exact((levels.value.mT.int() - zero_points) * scales)

    w, r = real(inputs[0], *inputs[7:9]), real(inputs[1], *inputs[9:11])
    return lstm(x, w, r, *inputs[2:7], product=_quantized_product, **attributes)


def _free_running(function: Callable[..., Any], call: Call) -> list[Estimate]:
    reason = f"this {call.node.op_type} amplifies rounding too much to be judged without the state of each step"
    return [replace(item, vacuous=reason if is_vacuous(item) else None) for item in run_bounded(call, function)]


def _step_by_step(
    function: Callable[..., Any], call: Call, estimates: Sequence[Estimate], observed: Sequence[Any]
) -> list[Estimate]:
    if observed[0] is None:
        for estimate, output in zip(estimates, observed, strict=True):
            require(output is None or not estimate.vacuous, estimate.vacuous or "")
    if not is_float(observed[0]) or observed[0].shape != estimates[0].held.shape:
        return list(estimates)
    precision = estimates[0].precision
    call = replace(call, arithmetic=Arithmetic(precision == "tf32", precision == "low-precision"))
    states = observed[0].double()
    # A provider may go on with a state that it has not rounded to a half.
    seen = Bounded(states, states.abs() * call.units(0, 2) if call.units(0, 1) else None, call)
    return run_bounded(call, partial(function, seen=seen))


def _departure(function: Callable[..., Any], call: Call) -> str | None:
    if "ThresholdedRelu" in call.attributes.get("activations", ()) and "activation_alpha" not in call.attributes:
        return f"ONNX Runtime's {call.node.op_type} gives ThresholdedRelu a default alpha of 0 instead of 1."
    if "clip" not in call.attributes:
        return None
    unclipped = replace(call, op=composite(call.node.op_type, partial(function, clips_cell=False)))
    if torch.equal(call.run(call.helds)[0], unclipped.run(call.helds)[0]):
        return None
    return "ONNX Runtime's LSTM does not apply `clip` to the cell state before the last activation."


def _recurrent(op_type: str, function: Callable[..., Any], **fields: Any) -> Op:
    allowance, choice = partial(_free_running, function), partial(_step_by_step, function)
    return composite(
        op_type, function, allowance=allowance, choice=choice, departure=partial(_departure, function), **fields
    )


OPS = [
    _recurrent("RNN", rnn, since=7, traits=Trait.PRODUCT),
    _recurrent("GRU", gru, since=7, traits=Trait.PRODUCT),
    _recurrent("LSTM", lstm, since=7, traits=Trait.PRODUCT),
    _recurrent(
        "DynamicQuantizeLSTM",
        quantized_lstm,
        domain=MICROSOFT,
        traits=Trait.QUANTIZED,
    ),
]
