"""Replays a saved case on one version of a kernel."""

from __future__ import annotations

from pathlib import Path
from typing import Literal, NamedTuple

from oracle.core import typed
from oracle.core.results import Finding
from oracle.declare import UsageError
from oracle.engine.listener import Listener
from oracle.engine.settings import Settings
from oracle.engine.targets import built_in_name, recorded
from oracle.traffic.run import replay

State = Literal["passes", "fails", "skipped"]
# These say that the adapter and this version do not fit together, and nothing of the kernel.
_MISFITS = ("TypeError", "AttributeError", "NameError", "ImportError", "ModuleNotFoundError")


class Named(NamedTuple):
    """A target in its parts. `place` is a built-in name, a file or a module."""

    place: str
    release: str
    kernel: str

    @classmethod
    def of(cls, target: str) -> Named:
        place, _, kernel = target.partition(":")
        engine, _, release = place.partition("@")
        name = built_in_name(engine)
        return cls(name, release, kernel) if name else cls(place, "", kernel)

    def like(self, origin: Named) -> Named:
        """What it leaves open is as in the target that failed the case, if that is the same."""
        if self.place != origin.place:
            return self
        return Named(self.place, self.release or origin.release, self.kernel or origin.kernel)

    def at(self, release: str | None) -> str:
        place = f"{self.place}@{release}" if release else recorded(self.place)
        return f"{place}:{self.kernel}" if self.kernel else place


class Tried(NamedTuple):
    """`why` is the failure, or the reason for the skip."""

    state: State
    why: str = ""

    def __str__(self) -> str:
        return f"{self.state}: {self.why}" if self.why else self.state


class _Quiet(Listener):
    def printed(self, *_: object) -> None:
        pass


def try_on(case: Path, target: str, settings: Settings) -> Tried:
    try:
        report = replay(case, [target], settings, _Quiet())
    except UsageError as error:
        if str(error).startswith((f"{case} is damaged", f"{case} is not a valid case")):
            raise
        return Tried("skipped", _line(str(error)))
    if report.interrupted:
        raise KeyboardInterrupt
    if report.passed:
        return Tried("passes")
    if finding := next((x for kernel in report.kernels for x in kernel.findings), None):
        return Tried("skipped" if _is_a_misfit(finding, case) else "fails", _line(finding.headline))
    reasons = [*report.errors, *(each.reason for each in report.kernels if each.reason)]
    return Tried("skipped", _line(reasons[0]) if reasons else "the case was not judged")


def _is_a_misfit(finding: Finding, case: Path) -> bool:
    """Unless that is the very failure that the case was saved for."""
    saved = str(typed.read_record(case, "a case").get("finding"))
    return finding.kind == "exception" and any(
        name in finding.symptom and name not in saved for name in _MISFITS
    )


def _line(text: str) -> str:
    """The last line, which in a traceback is the error."""
    return text.strip().rpartition("\n")[2]
