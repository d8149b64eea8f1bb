"""Markdown in which other people's words stay text."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence

from oracle.report.text import printable

_ENTITIES = {"&": "&amp;", "<": "&lt;", ">": "&gt;", "|": "&#124;"}
_MARKUP = re.compile(r"[\\`*\[\]~$]|(?<![^\W_])_|_(?![^\W_])")
_REFERENCE = re.compile(r"((?<!\w)@|(?<!&)#)(?=\w)")  # a forge would link it, and notify


def text(words: object) -> str:
    """One line, fit for a cell of a table."""
    line = " ".join(printable(str(words)).split())
    line = _MARKUP.sub(r"\\\g<0>", line.translate(str.maketrans(_ENTITIES)))
    return _REFERENCE.sub(r"\1&#8288;", line)


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """Of cells that are Markdown already."""
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)
