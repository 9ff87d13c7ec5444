"""Operators that slide a window over an image: convolutions and pools."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

from onnxval_models.operators.data import noise, pick
from onnxval_models.operators.record import Call, Operator

_IMAGE = (2, 2, 5, 7)
# The input's shape, the window's, and how it is placed.
_WINDOWS: dict[str, tuple[Sequence[int], Sequence[int], dict[str, Any]]] = {
    "no-padding": (_IMAGE, (3, 3), {}),
    "padded": (_IMAGE, (3, 3), {"pads": [1, 1, 1, 1]}),
    "uneven-padding": (_IMAGE, (3, 3), {"pads": [0, 2, 1, 0]}),
    "oblong-window-and-strides": (_IMAGE, (2, 3), {"strides": [3, 2]}),
    "dilated": (_IMAGE, (2, 3), {"dilations": [3, 2]}),
    "same-upper": (_IMAGE, (2, 2), {"auto_pad": "SAME_UPPER", "strides": [2, 2]}),
    "same-lower": (_IMAGE, (2, 2), {"auto_pad": "SAME_LOWER", "strides": [2, 2]}),
    "window-larger-than-image": ((1, 2, 2, 2), (3, 3), {"pads": [1, 1, 1, 1]}),
    "pixels-past-a-block": ((1, 1, 25, 41), (3, 3), {"pads": [1, 1, 1, 1]}),
    "channels-past-a-block": ((1, 65, 2, 3), (1, 1), {}),
    "one-element": ((1, 1, 1, 1), (1, 1), {}),
    "no-images": ((0, 2, 5, 7), (3, 3), {}),
    "one-axis": ((2, 2, 9), (3,), {"pads": [1, 0]}),
    "three-axes": ((1, 2, 3, 4, 5), (2, 2, 3), {}),
}


def _random_window(rng: np.random.Generator) -> tuple[np.ndarray, Sequence[int], dict[str, Any]]:
    x = noise(pick(rng, [1, 2]), pick(rng, [1, 3, 17]), pick(rng, [5, 8]), pick(rng, [5, 16, 33]), seed=rng)
    window = [pick(rng, [1, 2, 3]) for _ in range(2)]
    pads = [int(rng.integers(size)) for size in window * 2]
    return x, window, {"pads": pads, "strides": [pick(rng, [1, 2]) for _ in range(2)]}


def _conv(
    op_type: str, x: np.ndarray, window: Sequence[int], maps: int = 3, has_bias: bool = True, **attributes: Any
) -> Call:
    group, channels = attributes.get("group", 1), x.shape[1]
    leading = (maps, channels // group) if op_type == "Conv" else (channels, maps // group)
    w, bias = noise(*leading, *window, dtype=x.dtype, seed=1), noise(maps, dtype=x.dtype, seed=2)
    return Call({"x": x, "w": w, "bias": bias if has_bias else None}, {"kernel_shape": list(window), **attributes})


def _conv_cases(op_type: str) -> Iterator[tuple[str, Call]]:
    conv, x = partial(_conv, op_type), noise(*_IMAGE)
    yield from ((name, conv(noise(*shape), window, **given)) for name, (shape, window, given) in _WINDOWS.items())
    yield "no-bias", conv(x, (3, 3), has_bias=False)
    yield "maps-past-a-block", conv(noise(1, 2, 3, 3), (1, 1), maps=65)
    yield "groups", conv(noise(1, 4, 3, 4), (2, 2), maps=6, group=2)
    yield "depthwise", conv(x, (3, 3), maps=2, group=2)
    yield "depthwise-two-maps-each", conv(x, (3, 3), maps=4, group=2)
    yield "float16", conv(x.astype(np.float16), (3, 3))
    if op_type == "ConvTranspose":
        yield "output-padding", conv(x, (3, 3), strides=[2, 2], pads=[1, 1, 1, 1], output_padding=[1, 0])


def _generate_conv(op_type: str, rng: np.random.Generator) -> Call:
    x, window, placing = _random_window(rng)
    return _conv(op_type, x, window, pick(rng, [1, 5, 33]), rng.random() < 0.7, **placing)


def _pool(x: np.ndarray, window: Sequence[int], **attributes: Any) -> Call:
    # AveragePool has dilations from opset 19.
    return Call({"x": x}, {"kernel_shape": list(window), **attributes}, opset=19 if "dilations" in attributes else 17)


def _pool_cases(op_type: str) -> Iterator[tuple[str, Call]]:
    x, padded = noise(*_IMAGE), {"pads": [1, 1, 1, 1]}
    yield from ((name, _pool(noise(*shape), window, **given)) for name, (shape, window, given) in _WINDOWS.items())
    yield "all-negative", _pool(x - 120, (3, 3), **padded)
    yield "ceil-mode", _pool(x, (2, 2), strides=[2, 2], ceil_mode=1)
    yield "float16", _pool(x.astype(np.float16), (3, 3))
    if op_type == "AveragePool":
        yield "padding-counted", _pool(x, (3, 3), count_include_pad=1, **padded)


def _generate_pool(rng: np.random.Generator) -> Call:
    x, window, placing = _random_window(rng)
    return _pool(x, window, **placing)


WINDOWS = [
    *(
        Operator(name, name, partial(_conv_cases, name), partial(_generate_conv, name), constants=("w", "bias"))
        for name in ("Conv", "ConvTranspose")
    ),
    *(Operator(name, name, partial(_pool_cases, name), _generate_pool) for name in ("MaxPool", "AveragePool")),
]
