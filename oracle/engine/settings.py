"""The options of a run, and the amount of work that each effort stands for."""

from __future__ import annotations

import math
import os
import re
from dataclasses import dataclass, field
from typing import NamedTuple

from oracle.declare import UsageError, choose
from oracle.engine.focus import Focus

MAX_JOBS = 256
MAX_SHARDS = 1024
_SECONDS = {"": 1, "s": 1, "m": 60, "h": 3600, "d": 86400}


class Effort(NamedTuple):
    cases: int
    configurations: int  # on an accelerator, where each one is compiled
    giants: int  # cases ten times the size of a large one


EFFORTS = {
    "quick": Effort(400, 12, 0),
    "standard": Effort(2400, 32, 5),
    "deep": Effort(24_000, 250, 50),
}
# An interpreted call takes a hundred times as long, and JAX compiles for every new shape.
INTERPRETED_SHARE = 1 / 4
JAX_SHARE = 1 / 4


HELP = {
    "target": "A built-in name, a folder, file.py[:name] or module[:name]. May be repeated.",
    "op": "Only the kernels of this op.",
    "effort": "quick, standard or deep: fixed amounts of work.",
    "seed": "Another seed gives other random cases.",
    "fail_fast": "Stop at the first finding.",
    "jobs": "Worker processes. By default one for each core, up to 12.",
    "timeout": "The longest that one call may take.",
    "compile_timeout": "The same, for a configuration's first call on an accelerator.",
    "require_hardware": "Do not fall back to an interpreter or to the CPU.",
    "sanitize": "Also run the boundary cases under compute-sanitizer.",
    "compile_only": "Accept a kernel that can be compiled here but not run.",
    "debug": "Run the kernel in this process, so that breakpoint() works.",
    "time": "After the effort's cases, go on searching until this has passed: 90s, 10m, 1h30m.",
    "shard": "Run part I of N. The parts add up to the whole run.",
    "known": "A TOML file of accepted findings, which do not fail the run.",
    "python": "Run the targets in the environment of this interpreter.",
    "model": "Only this model's heads, window, cap and dtype: a config, its folder or a hub name.",
    "inputs": "Check on the values that were captured in this folder.",
    "out": "Where the report and the failing cases go.",
}


@dataclass(frozen=True)
class Settings:
    """The flags of `oracle check`, under the same names."""

    effort: str = "standard"
    seed: int = 0
    op: str | None = None
    fail_fast: bool = False
    jobs: int | None = None
    timeout: float = 60.0
    compile_timeout: float = 600.0
    require_hardware: bool = False
    sanitize: bool = False
    compile_only: bool = False
    debug: bool = False  # of a replay
    law: str | None = None  # only the cases of this law
    time: str | float | None = None
    shard: str | None = None
    known: str | os.PathLike[str] | None = None
    python: str | os.PathLike[str] | None = None
    focus: Focus = field(default_factory=Focus)  # made from `--model` or `--inputs`

    def __post_init__(self) -> None:
        choose("effort", self.effort, EFFORTS)
        if self.jobs is not None and not 1 <= self.jobs <= MAX_JOBS:
            raise UsageError(f"jobs must be from 1 to {MAX_JOBS}; got {self.jobs}")
        for name in ("timeout", "compile_timeout"):
            if not 0 < getattr(self, name) < math.inf:
                raise UsageError(f"{name} must be a positive number of seconds")
        if self.debug and self.python:
            raise UsageError("--debug runs the kernel in this process; leave out --python")
        _ = self.seconds, self.part

    @property
    def seconds(self) -> float:
        """`time` as a number, and 0 without one."""
        if self.time is None:
            return 0
        text = str(self.time).lower().replace(" ", "")
        terms = re.findall(r"(\d+(?:\.\d+)?)([smhd]|$)", text)
        seconds = sum(float(number) * _SECONDS[unit] for number, unit in terms)
        if "".join(map("".join, terms)) != text or not 0 < seconds < math.inf:
            raise UsageError(f"time must be a duration such as 90s, 10m or 1h; got {self.time!r}")
        return seconds

    @property
    def part(self) -> tuple[int, int]:
        """`shard` as (I, N), counting from 1."""
        text = "1/1" if self.shard is None else str(self.shard)
        found = re.fullmatch(r"\s*(\d{1,9})\s*/\s*(\d{1,9})\s*", text)
        if not found or not 1 <= int(found[1]) <= int(found[2]) <= MAX_SHARDS:
            raise UsageError(
                f"shard must be I/N, with I from 1 to N and N at most {MAX_SHARDS}; got {text!r}"
            )
        return int(found[1]), int(found[2])

    @property
    def workers(self) -> int:
        return self.jobs or min(cores(), 12)


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
