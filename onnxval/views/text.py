"""Text from a model stays text."""

from __future__ import annotations


def plain(text: object) -> str:
    """Spell out control characters, so that a name cannot move the cursor, break a line or reverse what follows."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in str(text))
