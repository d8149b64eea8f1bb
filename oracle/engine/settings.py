"""The options of a run, and the amount of work that each effort stands for."""

from __future__ import annotations

import math
import os
import re
from dataclasses import dataclass
from typing import Annotated, NamedTuple, get_args, get_origin, get_type_hints

from oracle.core.results import MATCHES
from oracle.declare import UsageError, choose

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


class Flag(NamedTuple):
    """How a field of `Settings` appears on a command line."""

    help: str
    metavar: str | None = None
    short: str | None = None


PathLike = str | os.PathLike[str]
TARGET = Flag("A built-in name, a folder, file.py[:name] or module[:name]. May be repeated.", "T")
OUT = Flag("Where the report and the failing cases go.", "DIR")


@dataclass(frozen=True)
class Settings:
    """The flags of a run. The commands and the pytest plugin derive their options from these."""

    effort: Annotated[str, Flag("quick, standard or deep: fixed amounts of work.", "LEVEL")] = (
        "standard"
    )
    seed: Annotated[int, Flag("Another seed gives other random cases.")] = 0
    op: Annotated[str | None, Flag("Only the kernels of this op.", "OP")] = None
    fail_fast: Annotated[bool, Flag("Stop at the first finding.")] = False
    jobs: Annotated[
        int | None, Flag("Worker processes. By default one for each core, up to 16.", short="-j")
    ] = None
    timeout: Annotated[float, Flag("The longest that one call may take.", "SECONDS")] = 60.0
    compile_timeout: Annotated[
        float, Flag("The same, for a configuration's first call on an accelerator.", "SECONDS")
    ] = 600.0
    require_hardware: Annotated[bool, Flag("Do not fall back to an interpreter or to the CPU.")] = (
        False
    )
    sanitize: Annotated[
        bool | None,
        Flag("Run more cases under compute-sanitizer, or none. By default a few, if it is there."),
    ] = None
    compile_only: Annotated[
        bool, Flag("Accept a kernel that can be compiled here but not run.")
    ] = False
    debug: Annotated[bool, Flag("Run the kernel in this process, so that breakpoint() works.")] = (
        False
    )
    time: Annotated[
        str | float | None,
        Flag(
            "After the effort's cases, go on searching until this has passed: 90s, 10m, 1h30m.",
            "DURATION",
        ),
    ] = None
    shard: Annotated[
        str | None, Flag("Run part I of N. The parts add up to the whole run.", "I/N")
    ] = None
    known: Annotated[
        PathLike | None,
        Flag("A TOML file of accepted findings, which do not fail the run.", "FILE"),
    ] = None
    python: Annotated[
        PathLike | None, Flag("Run the targets in the environment of this interpreter.", "PATH")
    ] = None
    model: Annotated[
        PathLike | None,
        Flag(
            "Only this model's heads, window, cap and dtype: a config, its folder or a hub name.",
            "NAME_OR_CONFIG",
        ),
    ] = None
    inputs: Annotated[
        PathLike | None, Flag("Check on the values that were captured in this folder.", "DIR")
    ] = None
    law: str | None = None  # a pytest test runs only the cases of this law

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
    def leads(self) -> bool:
        """Whether this part of a split run does what the whole run does only once."""
        return self.law in (None, MATCHES) and self.part[0] == 1

    @property
    def workers(self) -> int:
        return self.jobs or min(cores(), 16)


# Each flag, with the type of its value on a command line: the first of its field's types.
FLAGS: dict[str, tuple[type, Flag]] = {
    name: ((*get_args(hint.__origin__), hint.__origin__)[0], hint.__metadata__[0])
    for name, hint in get_type_hints(Settings, include_extras=True).items()
    if get_origin(hint) is Annotated
}
HELP = {name: flag.help for name, (_, flag) in FLAGS.items()}


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
