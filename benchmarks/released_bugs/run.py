"""Finds bugs that engines have released. docs/released-bugs.md has the method and the results.

Usage: python benchmarks/released_bugs/run.py [NAME...]
"""

from __future__ import annotations

import argparse
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import oracle
from oracle.api import Recorder
from oracle.core.results import Finding, KernelReport
from oracle.engine import run
from oracle.engine.settings import EFFORTS, Settings
from oracle.report.text import finding_text
from oracle.runtimes import releases, wheels

HERE = Path(__file__).resolve().parent
Setup = tuple[str, dict[str, str]]  # a target, and the environment that its workers need


def vllm(kernel: str) -> Callable[[str], Setup]:
    return lambda version: (f"vllm@{version}:{kernel}", {})


def narrow_strides(version: str) -> Setup:
    return f"{HERE / 'vllm_narrow_strides.py'}:paged_attention", {"VLLM_RELEASE": version}


def jax(version: str) -> Setup:
    """JAX goes into a folder of its own. It imports absl, and does not list it."""
    folder = releases.cache_folder() / "releases" / f"jax-{version}"
    wheels.install([f"jax=={version}", f"jaxlib=={version}", "absl-py", "opt-einsum"], folder)
    path = os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))
    return str(HERE / "jax_ragged.py"), {"PYTHONPATH": path}


class Bug(NamedTuple):
    """It is recognised by what it does, and by the conditions without which its case passes."""

    what: str
    setup: Callable[[str], Setup]
    faulty: str
    fixed: str
    needs: list[set[str]]  # exactly one of these
    gives_nan: bool

    def is_shown_by(self, finding: Finding) -> bool:
        nan = any(" is nan," in line for line in (finding.headline, *finding.details))
        return set(finding.needs) in self.needs and nan == self.gives_nan


ATTENTION = vllm("paged_attention")
BUGS = {
    "window-nan": Bug(
        "vLLM reads V left of the window",
        *(ATTENTION, "0.13.0", "0.14.0", [{"stale_window", "window"}], True),
    ),
    "jax-tail-nan": Bug(
        "JAX reads the tail of the last page", jax, "0.6.0", "0.6.1", [{"stale_slots"}], True
    ),
    "fp8-scales": Bug(
        "vLLM ignores the K and V scales when q is fp8",
        *(vllm("fp8_attention"), "0.21.0", "0.22.0", [{"k_scale"}, {"v_scale"}], False),
    ),
    "empty-merge": Bug(
        "vLLM merges two empty states into NaN",
        *(vllm("merge_states"), "0.25.0", "0.26.0", [{"empty_both"}], True),
    ),
    "tail-nan": Bug(
        "vLLM reads the tail of the last page",
        *(ATTENTION, "0.10.2", "0.35.0", [{"stale_slots"}], True),
    ),
    "softcap-nan": Bug(
        "vLLM's soft cap overflows", ATTENTION, "0.10.2", "0.35.0", [{"softcap"}], True
    ),
    "interpreter-wrap": Bug(
        "no released bug: vLLM's page offset wraps if `tl.int64` annotations are ignored",
        *(narrow_strides, "0.10.2", "0.35.0", [{"big_pool"}], False),
    ),
}


class Lookout(Recorder):
    """Ends the search once it has reported the bug. It has no say in which cases are drawn."""

    def __init__(self, bug: Bug, out: Path) -> None:
        super().__init__(out)
        self.bug = bug
        self.sighting: tuple[KernelReport, Finding] | None = None

    def found(self, kernel: KernelReport, finding: Finding) -> None:
        super().found(kernel, finding)
        if self.bug.is_shown_by(finding):
            self.sighting = kernel, finding
            raise KeyboardInterrupt


def show(bug: Bug, settings: Settings, out: Path) -> tuple[bool, str]:
    """Whether the search finds the bug, in a case that replays as a failure and then as a pass."""
    (target, environment), lookout = bug.setup(bug.faulty), Lookout(bug, out)
    with mock.patch.dict(os.environ, environment):
        report = run.check([target], settings, lookout)
    if not lookout.sighting:
        if report.interrupted:
            raise KeyboardInterrupt
        reasons = [*report.errors, *(each.reason or each.verdict for each in report.kernels)]
        return False, f"not found ({'; '.join(reasons)})"
    kernel, finding = lookout.sighting
    print(finding_text(kernel, finding, out), flush=True)
    verdicts = [
        replayed(bug, version, out / finding.case_file) for version in (bug.faulty, bug.fixed)
    ]
    found = f"found at case {finding.after_cases}, after {finding.after_seconds:.0f} s"
    replays = f"replayed: {verdicts[0]} on {bug.faulty}, {verdicts[1]} on {bug.fixed}"
    return verdicts == ["fail", "pass"], f"{found}; {replays}"


def replayed(bug: Bug, version: str, case: Path) -> str:
    target, environment = bug.setup(version)
    with mock.patch.dict(os.environ, environment):
        return oracle.replay(case, target).kernels[0].verdict


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(BUGS))
    parser.add_argument("--effort", default="quick", choices=EFFORTS)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("--out", type=Path, default=Path("reports/latest/released"))
    flags = parser.parse_args()
    if unknown := set(flags.names) - set(BUGS):
        parser.error(f"unknown bug {', '.join(sorted(unknown))}; choose from {', '.join(BUGS)}")
    settings, results = Settings(effort=flags.effort, seed=flags.seed, jobs=flags.jobs), {}
    for name in flags.names or BUGS:
        print(f"\n== {name}: {BUGS[name].what}", flush=True)
        results[name] = show(BUGS[name], settings, flags.out / name)
        print(results[name][1], flush=True)
    print()
    for name, (shown, words) in results.items():
        print(f"{'SHOWN' if shown else 'MISSED':7}{name:18}{words}")
    return not all(shown for shown, _ in results.values())


if __name__ == "__main__":
    sys.exit(main())
