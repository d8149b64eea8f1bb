"""The report's types, and the trials and outcomes that it is made from. No torch."""

from __future__ import annotations

import dataclasses
import re
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any, Literal, NamedTuple

from oracle.core.layers import LayerCoverage

FORMAT = 1
MATCHES = "matches the reference"
SECOND_CALL = "second call"
OTHER_LAYOUT = "another layout"
OTHER_DTYPE = "another dtype"
AFTER_A_CALL = (SECOND_CALL, OTHER_LAYOUT, OTHER_DTYPE)  # the laws that look for kept state
STREAM_ORDER = "stream order"
# The law of each of compute-sanitizer's tools.
SANITIZERS = {
    "under compute-sanitizer": "memcheck",
    "under racecheck": "racecheck",
    "under synccheck": "synccheck",
    "under initcheck": "initcheck",
}
REPEATED = "repeated calls"
COMPILES = "compiles"
NO_SHARE = "no case of the plan falls to this part of the run"
OTHER_STREAM = "other-stream"
LEAKS = "leaks-memory"
RACE, UNINITIALISED = "race", "uninitialised-memory"
INTERMITTENT, PREVIOUS_CALL, UNREPEATABLE = "intermittent", "previous-call", "unrepeatable"
# These causes say that a case does not always fail, and not where the fault lies.
NOT_ALWAYS = (INTERMITTENT, PREVIOUS_CALL, UNREPEATABLE)
ONE_LAW = "one law"  # the scope of a pytest test's own report; the run's report is in its parent
# A case file has these keys beside the fields of its case.
ENVELOPE = (
    *("format", "op", "target", "target_file", "kernel", "law", "digest"),
    *("finding", "when", "before", "repeats", "autotune"),
)

Json = dict[str, Any]
Recipe = Json  # a case outside a worker, which alone can parse it
When = Json  # conditions on the fields of a case: see engine/when.py
Verdict = Literal["pass", "fail", "load_error", "not_run", "incomplete"]
Mode = Literal["hardware", "interpreted", "compiled only"]


class Exit(IntEnum):
    """The command's exit codes."""

    PASSED = 0
    FINDING = 1
    USAGE = 2
    NOT_CHECKED = 3
    OUR_ERROR = 4
    INTERRUPTED = 130


class Signature(NamedTuple):
    """Failures with different ones are different faults. Only an exception has a `line`."""

    symptom: str
    line: tuple[str, ...] = ()

    @classmethod
    def of(cls, kind: str, symptom: str, trace: str) -> Signature:
        """The line is the one that raised, and the last one before it that is not a library's."""
        frames = re.findall(r'^  File (".*", line \d+)', trace, re.M) if kind == "exception" else []
        own = [frame for frame in frames if not re.search(r"(site|dist)-packages", frame)]
        return cls(symptom, (*own[-1:], *frames[-1:]))


class Record:
    """A dataclass that also reads like its JSON: `report.kernels` or `report["kernels"]`."""

    def __getitem__(self, name: str) -> Any:
        return self.to_json()[name]

    def to_json(self) -> Json:
        assert dataclasses.is_dataclass(self)
        return dataclasses.asdict(self, dict_factory=_without_scripts)


def _without_scripts(fields: list[tuple[str, object]]) -> Json:
    """A script is a file of its own, and so are a case's tensors."""
    return {name: value for name, value in fields if name not in ("script", "files")}


@dataclass(frozen=True)
class Trial(Record):
    """A law to test on a case, `repeats` times, after calling the kernel on the cases `before`."""

    law: str
    case: Recipe
    before: list[Recipe] = field(default_factory=list)
    repeats: int = 1
    autotune: list[str] = field(default_factory=list)  # the configurations to run in


@dataclass(frozen=True)
class SavedCase:
    """A case file: `source` names it in messages, and `target` is where it was found."""

    source: str
    op: str
    trial: Trial
    target: str | None = None
    digest: str = ""


@dataclass(frozen=True)
class Outcome(Record):
    """How a trial ended. `message` is a failure's facts, or the reason for not judging it."""

    status: Literal["passed", "failed", "refused", "out of memory", "interpreted", "compiled only"]
    message: str = ""
    kind: str = ""
    symptom: str = ""
    trace: str = ""
    share: float = 0.0
    informative: bool = False
    reached: list[str] = field(default_factory=list)
    traits: dict[str, bool] = field(default_factory=dict)
    measures: dict[str, float] = field(default_factory=dict)
    needs_restart: bool = False  # the worker can no longer be trusted
    compiled_for: list[str] = field(default_factory=list)
    sources: dict[str, str] = field(default_factory=dict)  # that the worker has used so far
    configurations: dict[str, str] = field(default_factory=dict)  # each autotuned one's state
    unproved: bool = False  # the calls were right, but tell nothing of the trial's law
    held: int = 0  # bytes that the worker has gained since the kernel's first call
    path: dict[str, bool] = field(default_factory=dict)  # whether it took each branch that it met

    @property
    def signature(self) -> Signature:
        return Signature.of(self.kind, self.symptom, self.trace)

    def pin(self, trial: Trial) -> Trial:
        """The trial, held to the autotune configurations in which it ran."""
        ran = [name for name, state in self.configurations.items() if state == "run"]
        return dataclasses.replace(trial, autotune=ran) if ran else trial

    @property
    def other_mode(self) -> Mode | None:
        """How the kernel turned out to run, if the trial was planned for hardware in vain."""
        return (
            self.status if self.status == "interpreted" or self.status == "compiled only" else None
        )


@dataclass
class Finding(Record):
    """One cause of failures, with the smallest case that shows it."""

    cause: str  # a stable id
    kind: str
    law: str
    headline: str
    smallest: str
    details: list[str]
    remedy: str | None
    traceback: str
    symptom: str
    needs: list[str]  # the features and hazards without which the case passes
    explained: bool  # whether the headline is a tested explanation, or the bare facts
    trial: Trial
    hazards: list[str] = field(default_factory=list)  # the needs that `assumes` can waive
    digest: str = ""
    failures: int = 1
    after_cases: int = 0
    after_seconds: float = 0.0
    script: str | None = None  # the text of a standalone reproduction
    case_file: str | None = None  # relative to the report
    script_file: str | None = None
    known: str | None = None  # why it is accepted, from the file of known failures
    terms: str | None = None  # a digest of the entry that each of its failures was matched with
    when: When | None = None  # its conditions, if its cause says too little for a known failure
    picture: Json | None = None  # what `oracle report` draws
    index: int = 0  # in the plan, of its first failure
    files: dict[str, str] = field(default_factory=dict)  # that its case reads: base64, by name

    @classmethod
    def of(cls, trial: Trial, outcome: Outcome, smallest: str = "") -> Finding:
        """The bare facts of a failure. A diagnosis adds to them."""
        return cls(
            cause=slug(outcome.symptom),
            kind=outcome.kind,
            law=trial.law,
            headline=outcome.message,
            smallest=smallest,
            details=[],
            remedy=None,
            traceback=outcome.trace,
            symptom=outcome.symptom,
            needs=[],
            explained=False,
            trial=trial,
        )

    @property
    def signature(self) -> Signature:
        return Signature.of(self.kind, self.symptom, self.traceback)

    def covers(self, new: Finding) -> bool:
        """Whether a new finding is the same fault as this one.

        One that needs a further feature is the same, unless it has an explanation of its own.
        """
        if self.known or new.known:
            return (self.cause, self.known, self.terms) == (new.cause, new.known, new.terms)
        ours, theirs = self.signature.line, new.signature.line
        if ours and theirs and ours != theirs:
            return False
        if self.cause == new.cause or (ours and same_words(self.traceback, new.traceback)):
            return True
        if self.explained and new.explained:
            return False
        alike = self.symptom == new.symptom
        if self.hazards and new.hazards and self.remedy == new.remedy:
            # One wrong stride gives a wrong value, a stray write or an overrun, as the view has it.
            return alike or (self.remedy == 'assumes=["dense_inputs"]' and not ours and not theirs)
        if not alike:
            return False
        old_needs, new_needs = set(self.needs), set(new.needs)
        helped = bool(old_needs) and old_needs < new_needs and self.hazards == new.hazards
        return old_needs == new_needs or (helped and not new.explained)


def slug(*words: str) -> str:
    """Words as the id of a cause."""
    return re.sub(r"[^a-z0-9]+", "-", " ".join(words).lower()).strip("-")


def same_words(trace: str, other: str) -> bool:
    """Whether two tracebacks end in one message, but for its numbers."""
    ours, theirs = (
        [re.sub(r"\d+", "0", line) for line in each.splitlines()[1:] if not line.startswith(" ")]
        for each in (trace, other)
    )
    return ours == theirs


@dataclass
class KernelReport(Record):
    """What was learnt of one kernel. `cases` counts those that were judged."""

    target: str
    name: str
    op: str | None = None
    mode: Mode | None = None
    device: str | None = None
    version: str | None = None  # of the engine that the target wraps
    verdict: Verdict = "not_run"
    reason: str | None = None  # for a verdict other than pass or fail, or a search cut short
    cases: int = 0
    planned: int = 0  # the cases that were due, judged or not; 0 in a report that does not say
    findings: list[Finding] = field(default_factory=list)
    laws: dict[str, int] = field(default_factory=dict)
    worst_share: float = 0.0
    traits: dict[str, bool] = field(default_factory=dict)
    measures: dict[str, float] = field(default_factory=dict)
    refused: dict[str, int] = field(default_factory=dict)
    refused_share: float = 0.0
    out_of_memory: int = 0
    vacuous: int = 0  # judged cases whose bound was too wide to count as coverage
    waived: list[str] = field(default_factory=list)
    not_applicable: list[str] = field(default_factory=list)
    untested: list[str] = field(default_factory=list)
    reached: list[str] = field(default_factory=list)
    not_reached: list[str] = field(default_factory=list)
    constants: list[int] = field(default_factory=list)  # of its code, that cases were aimed at
    branches: dict[str, bool] = field(default_factory=dict)  # by line: whether any case took it
    rare_paths: list[str] = field(default_factory=list)  # that got further cases
    seconds: float = 0.0
    tolerates: dict[str, bool] = field(default_factory=dict)  # each waived hazard, as measured
    compiled_for: list[str] = field(default_factory=list)  # chips that were not there to run it
    no_longer_failing: list[str] = field(default_factory=list)  # known, but their cases pass
    sources: dict[str, str] = field(default_factory=dict)  # a digest of each of its files
    judge: str | None = None  # how its results were judged, as in "derived bound"
    declares_device: bool = False  # if so, `--require-hardware` takes the CPU too
    printed: str = ""  # by the kernel, in a replay
    python: str | None = None  # as `--python` gave it
    siblings: dict[str, str] = field(default_factory=dict)  # the op of each kernel of its target
    configurations: dict[str, int] = field(default_factory=dict)  # each autotuned one's cases
    notes: list[str] = field(default_factory=list)  # such as what was not looked for

    @property
    def unexpected(self) -> list[Finding]:
        """The findings that fail the kernel."""
        return [finding for finding in self.findings if finding.known is None]

    @property
    def judged_too_few(self) -> bool:
        """Whether under half of the planned cases were judged, which is too few for a pass."""
        return 2 * self.cases < self.planned


@dataclass
class Report(Record):
    """What `oracle check` writes as report.json."""

    format: int = FORMAT
    oracle: str = ""
    started: str = ""
    effort: str = ""
    seed: int = 0
    environment: dict[str, str] = field(default_factory=dict)
    kernels: list[KernelReport] = field(default_factory=list)
    interrupted: bool = False
    errors: list[str] = field(default_factory=list)  # our own
    seconds: float = 0.0
    checks: str = ""  # a digest of the code that draws and judges cases
    shard: str | None = None  # "I/N"
    scope: str | None = None  # what was run, if not the whole plan: a replay, one law, one model
    layers: list[LayerCoverage] = field(default_factory=list)  # under `--model`

    def settle_known(self) -> None:
        """A known failure of a target still occurs if any of its kernels has it."""
        seen = {(each.target, finding.cause) for each in self.kernels for finding in each.findings}
        for each in self.kernels:
            gone = each.no_longer_failing
            each.no_longer_failing = [cause for cause in gone if (each.target, cause) not in seen]

    @property
    def exit_code(self) -> Exit:
        verdicts = {kernel.verdict for kernel in self.kernels}
        ranked = [
            (self.interrupted, Exit.INTERRUPTED),
            ("fail" in verdicts, Exit.FINDING),
            (self.errors, Exit.OUR_ERROR),
            ("load_error" in verdicts, Exit.USAGE),
            (verdicts != {"pass"}, Exit.NOT_CHECKED),
            (any(each.missed for each in self.layers), Exit.NOT_CHECKED),
        ]
        return next((code for applies, code in ranked if applies), Exit.PASSED)

    @property
    def passed(self) -> bool:
        return self.exit_code == Exit.PASSED

    def __bool__(self) -> bool:
        return self.passed
