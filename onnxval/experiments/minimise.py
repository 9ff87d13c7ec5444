"""The one bisection: for guilty passes, deciding nodes, cures and reproducers."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeVar

_Item = TypeVar("_Item")


def shortest_prefix(items: Sequence[_Item], suffices: Callable[[list[_Item]], bool]) -> list[_Item]:
    """The fewest leading items, one at least, that suffice. All of them together must."""
    low, high = 1, len(items)
    while low < high:
        middle = (low + high) // 2
        low, high = (low, middle) if suffices(list(items[:middle])) else (middle + 1, high)
    return list(items[:low])


def minimise(items: Sequence[_Item], suffices: Callable[[list[_Item]], bool]) -> list[_Item] | None:
    """A subset that suffices and from which nothing can be dropped, preferring early items; None if all do not."""
    if not suffices(list(items)):
        return None
    needed: list[_Item] = []
    rest = list(items)
    while rest and not (needed and suffices(needed)):
        *rest, last = shortest_prefix(rest, lambda chosen: suffices(needed + chosen))
        needed.insert(0, last)
    return needed


def pruned(items: Sequence[_Item], suffices: Callable[[list[_Item]], bool]) -> list[_Item]:
    """As `minimise`, for items that suffice, when many are needed or when dropping one may make another idle.

    Runs are dropped from the end, longer after each success. It ends once every single item has failed to go.
    """
    kept = list(items)
    while True:
        before, end, length = len(kept), len(kept), 1
        while end:
            start = max(end - length, 0)
            if suffices(kept[:start] + kept[end:]):
                del kept[start:end]
                end, length = start, 2 * length
            elif end - start > 1:
                length = (end - start) // 2
            else:
                end, length = start, 1
        if len(kept) == before:
            return kept
