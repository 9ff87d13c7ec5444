"""Options given per tensor in Polygraphy's spelling: `name:value`, where the name may itself hold colons."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeAlias, TypeVar

from onnxval.errors import InputError

T = TypeVar("T")
NamedOption: TypeAlias = Mapping[str, Any] | Iterable[str] | str | None
# After a whole value, and before either a name or a default; or after a number and before the next, bare one.
_BOUNDARY = re.compile(r"(\]|(?:^|:)[-+\d.eEx×]+)[,\s]+(?=[^\s,:\[\]]+:|\[)|(:[-+\d.eE]+)\s+(?=[\d.])")


def parse_named(given: NamedOption, convert: Callable[[Any], T], option: str, example: str) -> dict[str, T]:
    """Each name's value. A value with no name is kept under ""."""
    if isinstance(given, Mapping):
        pairs = list(given.items())
    else:
        texts = [given] if isinstance(given, str) else given or []
        pairs = [item.strip().rpartition(":")[::2] for text in texts for item in _items(str(text))]
    values: dict[str, T] = {}
    for name, value in pairs:
        name = name.strip("'\"")
        try:
            converted = convert(value)
        except (ValueError, TypeError) as error:
            written = f"{name}:{value}" if name else str(value)
            raise InputError(f"{option} cannot use {written!r}: write it like {example}") from error
        if values.setdefault(name, converted) != converted:
            raise InputError(f"{option} gives two values for {repr(name) if name else 'the default'}")
    return values


def parse_shapes(given: NamedOption) -> dict[str, tuple[int, ...]]:
    return parse_named(given, _shape, "--input-shapes", "images:[1,3,640,640] or images:1x3x640x640")


def parse_ranges(given: NamedOption | tuple[float, float]) -> dict[str, tuple[float, float]]:
    if isinstance(given, tuple | list) and given and not isinstance(given[0], str):
        given = {"": given}
    return parse_named(given, _range, "--val-range", "[0,1] or ids:[0,999], the lower end first")  # type: ignore[arg-type]


def _items(text: str) -> list[str]:
    """One argument may hold several items: `a:[1,3] b:[2]`, or trtexec's `a:1x3,b:2`."""
    return _BOUNDARY.sub("\\1\\2\0", text).split("\0")


def _words(value: Any) -> list[Any]:
    if not isinstance(value, str):
        return list(value)
    if not value.strip():
        raise ValueError(value)
    return [word for word in re.split(r"[,xX×\s]+", value.strip("[]() ")) if word]


def _shape(value: Any) -> tuple[int, ...]:
    shape = tuple(int(str(word)) for word in _words(value))
    if any(size < 0 for size in shape):
        raise ValueError(value)
    return shape


def _range(value: Any) -> tuple[float, float]:
    low, high = map(float, _words(value))
    if not (low <= high and math.isfinite(high - low)):
        raise ValueError(value)
    return low, high
