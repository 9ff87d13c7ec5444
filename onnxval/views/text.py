"""Wording that the views share. Text from a model stays text."""

from __future__ import annotations

import os
import re
import textwrap

from onnxval.comparison.wording import count
from onnxval.report import Coverage

LONGEST_LINE = 180
_LONGEST_CODE = 199
# A word of each language, with its quoted parts kept whole.
_SHELL_WORD = re.compile(r"""(?:'[^']*'|"[^"]*"|\S)+""")
_PYTHON_ITEM = re.compile(r"""(?=\S)(?:'(?:\\.|[^'\\])*'|"(?:\\.|[^"\\])*"|[^,])+,?""")


def plain(text: object) -> str:
    """Spell out control characters, so that a name cannot move the cursor, break a line or reverse what follows."""
    whole = str(text)
    return whole if whole.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in whole)


def fold(line: str, indent: int = 4) -> str:
    """A line stays whole, for grep, unless it is too long to read."""
    if len(line) <= LONGEST_LINE:
        return line
    return textwrap.fill(line, LONGEST_LINE, subsequent_indent=" " * indent, break_on_hyphens=False)


def fold_code(code: str, indent: int, is_shell: bool) -> str:
    """Break a command between its words, or a Python call after its commas, so that it still runs when pasted."""
    if indent + len(code) <= _LONGEST_CODE:
        return code
    lines, *words = (_SHELL_WORD if is_shell else _PYTHON_ITEM).findall(code)
    width = indent + len(lines)
    for word in words:
        if width + len(word) >= LONGEST_LINE:
            lines, width = lines + " \\" * is_shell + "\n" + " " * (indent + 3), indent + 3
        lines, width = f"{lines} {word}", width + 1 + len(word)
    return lines


def as_argument(path: str | os.PathLike[str]) -> str:
    """For a command that is suggested, where a leading dash would make a path an option."""
    return f"./{path}" if os.fspath(path).startswith("-") else os.fspath(path)


def describe_coverage(coverage: Coverage, is_cleared: bool = False) -> str:
    """`is_cleared` says that nothing speaks against the nodes that were judged."""

    def share(part: int, whole: int, noun: str) -> str:
        if part == whole:
            return f"the one {noun}" if whole == 1 else f"all {whole:,} {noun}s"
        return f"{part:,} of {whole:,} {noun}{'s' * (whole != 1)}"

    nodes, samples = (
        share(coverage.judged, coverage.nodes, "node"),
        share(coverage.samples_judged, coverage.samples, "sample"),
    )
    if not coverage.judged and coverage.nodes and 0 < coverage.samples_judged < coverage.samples:
        return f"the nodes on {samples}; on another, judging failed"
    if not coverage.judged and coverage.nodes:
        return "no node: only the results were compared, so a wrong kernel may go unseen"
    parts = [f"{nodes} on {samples}" if coverage.samples_judged else f"{nodes}; no sample could be judged in full"]
    if is_cleared and coverage.judged:
        is_whole = (coverage.judged, coverage.samples_judged) == (coverage.nodes, coverage.samples)
        parts.append("no kernel is wrong" if is_whole else "none is wrong there")
    if 0 < coverage.samples_judged < coverage.samples:
        parts.append("of the other samples, only the results (--inspect all checks their nodes too)")
    if coverage.agreed:
        parts.append(f"{count(coverage.agreed, 'unchecked node')} gave equal bits on both sides, which proves nothing")
    return "; ".join(parts)
