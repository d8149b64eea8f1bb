"""bench.json: what `oracle bench` measured. No torch."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from oracle.core import typed
from oracle.core.results import FORMAT, Exit, Mode, Recipe, Record
from oracle.declare import UsageError

FASTEST_PEER = "the fastest peer"  # a key of `Timing.speed_over`, beside each `Timing.peer`

Status = Literal["timed", "wrong", "refused", "not_timed"]


@dataclass
class Ceilings(Record):
    """The most that a device did in this run: a large copy, and a large product in each dtype."""

    device: str
    gigabytes_per_second: float
    teraflops: dict[str, float] = field(default_factory=dict)


@dataclass
class Timing(Record):
    """One kernel on one shape. Only the status `timed` comes with figures."""

    target: str
    name: str
    peer: str | None = None  # the --against that named it
    version: str | None = None  # of the engine that the target wraps
    status: Status = "not_timed"
    reason: str | None = None  # for any other status
    mode: Mode | None = None
    device: str | None = None
    worst_share: float | None = None  # of the error bound, in the check
    case_file: str | None = None  # of a wrong kernel, relative to bench.json
    method: str | None = None  # how the calls were launched and clocked
    microseconds: float | None = None  # the median
    spread: float | None = None  # between the quartiles, as a share of the median
    samples: list[float] = field(default_factory=list)  # microseconds
    limit: Literal["bandwidth", "flops"] | None = None  # the ceiling that bounds this shape
    ceiling_share: float | None = None
    speed_over: dict[str, float] = field(default_factory=dict)  # a peer's best time over this one

    @property
    def label(self) -> str:
        return f"{self.target}:{self.name}"


@dataclass
class Shape(Record):
    """One piece of work, and every kernel that was given it."""

    work: str  # decode, prefill, cache_write...
    model: str
    size: str  # "8 x 8192": sequences and their tokens, or tokens alone
    description: str = ""
    bytes: int = 0  # the least that must be read and written
    flops: int = 0
    case: Recipe = field(default_factory=dict)
    timings: list[Timing] = field(default_factory=list)


@dataclass
class Mean(Record):
    """The geometric mean of a kernel's speed over a peer's, on the shapes that timed both."""

    work: str
    model: str
    kernel: str
    peer: str
    speed_over: float
    shapes: int


@dataclass
class Benchmark(Record):
    """What `oracle bench` writes as bench.json."""

    format: int = FORMAT
    kind: Literal["bench"] = "bench"
    oracle: str = ""
    started: str = ""
    environment: dict[str, str] = field(default_factory=dict)
    ceilings: list[Ceilings] = field(default_factory=list)
    shapes: list[Shape] = field(default_factory=list)
    means: list[Mean] = field(default_factory=list)
    not_loaded: dict[str, str] = field(default_factory=dict)  # the reason, by target or kernel
    left_out: dict[str, str] = field(default_factory=dict)  # the op of each kernel without a shape
    interrupted: bool = False
    errors: list[str] = field(default_factory=list)  # our own
    seconds: float = 0.0

    @property
    def exit_code(self) -> Exit:
        """As for a check. A kernel that refuses a shape, or does not run on hardware, counts only
        if its target has no time at all."""
        timings = [timing for shape in self.shapes for timing in shape.timings]
        statuses = {timing.status for timing in timings}
        timed = {timing.target for timing in timings if timing.status == "timed"}
        missed = any(t.status == "not_timed" and t.mode in ("hardware", None) for t in timings)
        untimed = missed or not timed or timed != {timing.target for timing in timings}
        ranked = [
            (self.interrupted, Exit.INTERRUPTED),
            ("wrong" in statuses, Exit.FINDING),
            (self.errors, Exit.OUR_ERROR),
            (self.not_loaded, Exit.USAGE),
            (untimed, Exit.NOT_CHECKED),
        ]
        return next((code for applies, code in ranked if applies), Exit.PASSED)


def read_benchmark(path: Path) -> Benchmark:
    """A bench.json, or the one in a folder."""
    path = path / "bench.json" if path.is_dir() else path
    fields = typed.read_json(path, "a bench.json")
    typed.check_format(fields, FORMAT, path, "a bench.json")
    if fields.get("kind") != "bench":
        raise UsageError(f"{path} is not a bench.json; make one with `oracle bench`")
    benchmark = typed.structure(Benchmark, fields, str(path))
    for timing in (timing for shape in benchmark.shapes for timing in shape.timings):
        if (timing.status == "timed") != ((timing.microseconds or 0) > 0):
            raise UsageError(f"{path} is damaged: {timing.label}'s time contradicts its status")
    return benchmark
