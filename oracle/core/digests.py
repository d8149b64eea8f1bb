"""Fingerprints of the code that a report is evidence about. No torch."""

from __future__ import annotations

import functools
import hashlib
from pathlib import Path

PACKAGE = Path(__file__).absolute().parent.parent
OURS = "oracle:"  # starts the name of a source file that ships with the oracle
# All that decides which cases are drawn, and how they are judged.
_CHECKS = (
    *("declare.py", "reference/**/*.py", "core/**/*.py", "ops/**/*.py"),
    *(f"engine/{name}.py" for name in ("search", "settings", "triage")),
    *(f"engine/worker/{name}.py" for name in ("pairwise", "plan", "runner", "trials")),
)


def of_file(path: Path) -> str:
    """The same whichever line ends a checkout has."""
    return _digest(path.read_bytes().replace(b"\r\n", b"\n"))


@functools.cache
def of_checks() -> str:
    files = sorted(path for pattern in _CHECKS for path in PACKAGE.glob(pattern))
    return _digest("".join(map(of_file, files)).encode())


def _digest(contents: bytes) -> str:
    return hashlib.sha256(contents).hexdigest()[:16]
