"""Text from a model stays text."""

from __future__ import annotations


def plain(text: object) -> str:
    """Spell out control characters, so that a name cannot move the cursor, break a line or reverse what follows."""
    whole = str(text)
    return whole if whole.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in whole)
