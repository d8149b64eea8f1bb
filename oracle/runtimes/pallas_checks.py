"""Makes errors of what JAX's TPU interpreter only prints. It replaces no part of it."""

import contextlib
import io
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO

from oracle.runtimes.faults import Fault

INTERPRETER = "jax._src.pallas.mosaic.interpret.interpret_pallas_call"
MAX_COMPARISONS = 100_000  # of two accesses, in one launch: about a second

_ACCESS = r"  (read|write) of \('(\w+)'.*?(?:(\S+?:\d+)\S*(?: \(\S*\))?)?\n"
_RACE = re.compile(rf"RACE DETECTED\n{_ACCESS}(?s:.*?){_ACCESS}")
_SEMAPHORE = re.compile(r"Semaphore \d+ has non-zero count .* at kernel exit: (\d+)")
_STRAY = re.compile(r"^\w+Error: (Out-of-bounds .*)", re.MULTILINE)


class _Detection:
    """The interpreter's `detect_races`, which it tests at every access.

    JAX compares an access with all earlier ones to its buffer, so on a long context a right kernel
    would seem to hang. This turns false for the rest of a launch that has spent its comparisons.
    """

    def __init__(self) -> None:
        self.launches: dict[int, Any] = {}  # the memory of each, which JAX drops at the end

    def __bool__(self) -> bool:
        state = vars(sys.modules[INTERPRETER])
        memory, races = state.get("_shared_memory"), state.get("races")
        if memory is None or races is None:
            return True
        self.launches[id(memory)] = memory
        counts = [(len(w), len(races.reads.get(key, ()))) for key, w in races.writes.copy().items()]
        return sum(writes * (writes + reads) for writes, reads in counts) < 2 * MAX_COMPARISONS


DETECT_RACES = _Detection()


class _Tee:
    """A stream that also keeps what is written to it."""

    def __init__(self, stream: TextIO) -> None:
        self.stream, self.kept = stream, io.StringIO()

    def write(self, text: str) -> int:
        self.kept.write(text)
        return self.stream.write(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.stream, name)


@contextlib.contextmanager
def checked() -> Iterator[None]:
    """Raise `Fault` for a race, a stray access or an unfinished copy in a launch made inside."""
    try:
        with contextlib.redirect_stdout(_Tee(sys.stdout)) as tee:
            yield
        printed = tee.kept.getvalue()
        if DETECT_RACES.launches and (fault := _race(printed) or _left_over(printed)):
            raise fault
    except RuntimeError as error:  # how JAX passes on an error of its interpreter
        if not DETECT_RACES.launches:
            raise
        if fault := _race(str(error)):  # from JAX 0.12 on, a race is raised
            raise fault from error
        if stray := _STRAY.search(str(error)):
            raise _out_of_bounds(stray[1]) from error
        if "MemoryError" in str(error):
            raise MemoryError("the TPU interpreter ran out of memory") from error
        raise
    finally:
        DETECT_RACES.launches.clear()


def _race(printed: str) -> Fault | None:
    if "RACE DETECTED" not in printed:
        return None
    what = "Two accesses to a buffer race"
    if found := _RACE.search(printed):
        later, space, here, earlier, _, there = found.groups()
        what = f"The {later} of {space.upper()}{_at(here)} races with the {earlier}{_at(there)}"
    return Fault("race", "race", f"{what}: no wait on a semaphore lies between them.")


def _left_over(printed: str) -> Fault | None:
    from jax._src.source_info_util import summarize

    semaphores = [each for memory in DETECT_RACES.launches.values() for each in memory.sem.values()]
    for copy in (task.__self__ for each in semaphores for tasks in each.tasks for task in tasks):
        if copy.state.name != "COMPLETED" and not _is_empty(copy):
            where = _at(":".join(summarize(copy.source_info).split(":")[:2]))
            facts = f"The copy that starts{where} is never waited for, so the kernel exits with"
            return Fault("race", "unawaited-copy", f"{facts} a semaphore that is not zero.")
    if found := _SEMAPHORE.search(printed):
        facts = f"The kernel exits with a semaphore at {found[1]}; it must wait until each is zero."
        return Fault("race", "nonzero-semaphore", facts)
    return None


def _is_empty(copy: Any) -> bool:
    """A copy of nothing needs no wait."""
    indices = [index for each in copy.src_transforms for index in getattr(each, "indices", ())]
    return any(getattr(index, "size", 1) == 0 for index in indices)


def _out_of_bounds(complaint: str) -> Fault:
    access = "load" if re.search(r"^\S+ read| input ", complaint) else "store"
    facts = f"The kernel reaches outside a buffer. {complaint}"
    return Fault("out of bounds", f"out-of-bounds-{access}", facts)


def _at(location: str | None) -> str:
    return f" at {Path(location).name}" if location else ""
