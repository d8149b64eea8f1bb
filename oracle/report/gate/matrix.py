"""The matrix file."""

from __future__ import annotations

import fnmatch
import os
import re
import typing
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

from oracle.core import typed
from oracle.core.results import Mode
from oracle.declare import UsageError

Effort = Literal["quick", "standard", "deep"]
EFFORTS: tuple[str, ...] = typing.get_args(Effort)
MAX_SHARDS = 256  # GitHub's limit on the jobs of one matrix

_LISTS = ("ops", "kernels", "features", "runner")
_TRUTH = {"true": True, "yes": True, "false": False, "no": False}
_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028\u2029\ufffe\uffff]")
_REGULAR = re.compile(r"\.[*+]|[\\^$|]")  # what marks a pattern as a regular expression


@dataclass(frozen=True)
class Row:
    """One `[[row]]`. The keys from `runner` on say how the workflow gets its evidence."""

    target: str
    mode: Mode
    name: str = ""
    ops: list[str] = field(default_factory=list)
    kernels: list[str] = field(default_factory=list)
    device: str | None = None
    effort: Effort | None = None
    required: bool = True
    known: str | None = None
    max_refused: float | None = None  # a share of the cases, from 0 to 1
    features: list[str] = field(default_factory=list)
    runner: list[str] = field(default_factory=list)
    shards: int = 1
    install: str | None = None
    python: str | None = None

    def allows(self, device: str | None) -> bool:
        return not self.device or bool(_pattern(self.device).search(device or ""))

    @property
    def accelerated(self) -> bool:
        """Whether it is a row for a GPU or a TPU. One for hardware is, unless it names the CPU."""
        return self.mode == "hardware" and "cpu" not in (self.device or "").lower()

    @property
    def pinned(self) -> bool:
        """Whether it is checked with other packages than the gate has."""
        return bool(self.install or self.python)

    @property
    def demand(self) -> str:
        device = f" on {self.device}" if self.device else ""
        return f"{self.mode}{device}" + (f", {self.effort} effort" if self.effort else "")


@dataclass(frozen=True)
class Workflow:
    """The `[workflow]` table: what every job does first."""

    oracle: str | None = None
    install: str | None = None
    python_version: str = "3.12"
    branches: list[str] = field(default_factory=lambda: ["main"])


@dataclass(frozen=True)
class Matrix:
    row: list[Row] = field(default_factory=list)
    workflow: Workflow = Workflow()


def read_matrix(path: Path, built_in: Collection[str]) -> Matrix:
    """`built_in` has the names of the targets that may be written in any letter case."""
    fields = typed.read_toml(path)
    if isinstance(fields.get("row"), dict):
        raise UsageError(f"{path}: begin each row with [[row]], in two pairs of brackets")
    if isinstance(fields.get("row"), list):
        fields["row"] = list(map(_tidied, fields["row"]))
    matrix = typed.structure(Matrix, fields, str(path))
    if not matrix.row:
        raise UsageError(f"{path} has no [[row]], so it would let anything pass; add one")
    rows: dict[str, Row] = {}
    for number, (row, given) in enumerate(zip(matrix.row, fields["row"], strict=True), 1):
        where = f"{path}: row {number}"
        _validate(row, given, where)
        name = row.name or f"{row.target}, {row.demand}"
        if name in rows:
            raise UsageError(f"{where}: another row is named {name!r}; give each its own name")
        rows[name] = _plain(replace(row, name=name), built_in)
    return replace(matrix, row=list(rows.values()))


def _plain(row: Row, built_in: Collection[str]) -> Row:
    """The row as `oracle check` would have it, with a target's `:name` among the kernels."""
    target, kernels = row.target.replace("\\", "/"), row.kernels
    place, _, name = target.rpartition(":")
    if place and name.replace(".", "_").isidentifier():
        target, kernels = place, [name, *kernels]
    engine = target.partition("@")[0]
    if engine.lower() in built_in and not os.access(target, os.F_OK):
        target = engine.lower() + target.removeprefix(engine)
    return replace(row, target=target, kernels=kernels, ops=[op.lower() for op in row.ops])


def _tidied(row: Any) -> Any:
    """Stray spaces, one value for a list, and "True", "2" or "5%" in quotes are all clear."""

    def tidy(key: str, value: Any) -> Any:
        if not isinstance(value, str):
            return [tidy("", each) for each in value] if isinstance(value, list) else value
        value = value.strip()
        if key == "required":
            return _TRUTH.get(value.lower(), value)
        if key == "shards" and re.fullmatch(r"\d{1,9}", value):
            return int(value)
        if key == "max_refused" and re.fullmatch(r"\d{1,9}(\.\d{1,9})? ?%?", value):
            return float(value.rstrip("%")) / (100 if value.endswith("%") else 1)
        return [value] if key in _LISTS else value

    return {key: tidy(key, value) for key, value in row.items()} if isinstance(row, dict) else row


def _validate(row: Row, given: dict[str, Any], where: str) -> None:
    for key, value in given.items():
        values = value if isinstance(value, list) else [value]
        if key != "name" and (not values or "" in values):
            raise UsageError(f"{where}: {key} is empty; fill it in or leave it out")
        if key != "install" and any(_CONTROL.search(str(each)) for each in values):
            hint = "write a path with / between its parts"
            raise UsageError(f"{where}: {key} has a control character: {value!r:.60}; {hint}")
    if not 1 <= row.shards <= MAX_SHARDS:
        raise UsageError(f"{where}: shards must be from 1 to {MAX_SHARDS}; got {row.shards}")
    if row.max_refused is not None and not 0 <= row.max_refused <= 1:
        hint = 'write 0.05 or "5%"'
        raise UsageError(f"{where}: max_refused is from 0 to 1; got {row.max_refused}; {hint}")
    try:
        row.allows("")
    except re.error as error:
        raise UsageError(f"{where}: device is not a valid pattern ({error})") from None


def _pattern(device: str) -> re.Pattern[str]:
    """It matches whole words, so that "H20" does not pass for an H200."""
    expression = device if _REGULAR.search(device) else fnmatch.translate(device)[:-2]
    return re.compile(rf"(?<![a-z0-9])(?:{expression})(?![a-z0-9])", re.IGNORECASE)
