"""Pairing the inputs or outputs of a model with those of its twin."""

from __future__ import annotations


def match_names(wanted: list[str], offered: list[str]) -> dict[str, str]:
    """Pair by name, and those left over by position if there are equally many."""
    left, right = [name for name in wanted if name not in offered], [name for name in offered if name not in wanted]
    renamed = dict(zip(left, right, strict=True)) if len(left) == len(right) else {}
    return {name: renamed.get(name, name) for name in wanted if name in offered or name in renamed}
