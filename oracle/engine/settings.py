"""The options of a run, and the amount of work that each effort stands for."""

from __future__ import annotations

import math
import os
from dataclasses import dataclass
from typing import NamedTuple

from oracle.declare import UsageError, choose

MAX_JOBS = 256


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
    law: str | None = None  # only the cases of this law

    def __post_init__(self) -> None:
        choose("effort", self.effort, EFFORTS)
        if self.jobs is not None and not 1 <= self.jobs <= MAX_JOBS:
            raise UsageError(f"jobs must be from 1 to {MAX_JOBS}; got {self.jobs}")
        for name in ("timeout", "compile_timeout"):
            if not 0 < getattr(self, name) < math.inf:
                raise UsageError(f"{name} must be a positive number of seconds")

    @property
    def workers(self) -> int:
        return self.jobs or min(cores(), 12)


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
