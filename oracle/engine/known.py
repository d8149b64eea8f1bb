"""The file of known failures: findings that are shown and saved, and do not fail a run."""

from __future__ import annotations

import contextlib
import json
import os
from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path

from oracle.core import digests, typed
from oracle.core.results import (
    ENVELOPE,
    LEAKS,
    MATCHES,
    NOT_ALWAYS,
    Finding,
    KernelReport,
    Mode,
    Outcome,
    Trial,
    When,
    slug,
)
from oracle.declare import UsageError
from oracle.engine import targets, when

# These say how a call ended or when it fails, and nothing of why. Features may follow them.
_SYMPTOMS = ("wrong-value", "raises", "exits", "crash", "hang", "sanitizer", "out-of-memory", LEAKS)


def is_broad(cause: str) -> bool:
    """Whether any number of faults could have this cause. A scenario puts an op's name first."""
    return any(f"-{each}-" in f"-{cause}-" for each in (*_SYMPTOMS, *NOT_ALWAYS))


@dataclass(frozen=True)
class _Table:
    """One `[[known]]` table."""

    target: str
    cause: str
    reason: str
    case: str | None = None
    when: When = field(default_factory=dict)
    message: str | None = None
    version: str | None = None
    kernel: str | None = None
    mode: Mode | None = None
    link: str | None = None


@dataclass(frozen=True)
class _File:
    known: list[_Table] = field(default_factory=list)


class Accepted:
    """The failure that an entry describes, with what its saved case adds."""

    def __init__(self, entry: _Table, folder: Path, where: str) -> None:
        _validate(entry, where)
        self.entry, self.cause = entry, entry.cause.strip().lower()
        self.reason = " ".join(filter(None, (entry.reason.strip(), entry.link)))
        self.broad = is_broad(self.cause)
        self.by_case_alone = self.broad and not entry.when
        self.when, self.message = entry.when, (entry.message or "").strip().lower()
        self.kernel = entry.kernel or _parts(entry.target)[2]
        self.trial: Trial | None = None
        self.op: str | None = None
        self.case = _beside(folder, entry.case) if entry.case else None
        if self.case:
            self._read(self.case, where)
        elif self.broad and not (self.when or self.message):
            raise UsageError(f"{where}: {_what_to_add(self.cause, self.kernel)}")
        terms = json.dumps([self.cause, self.when, self.message], sort_keys=True)
        self.terms = digests.of_bytes(terms.encode())

    def describes(self, case: dict[str, object], features: Collection[str], words: str) -> bool:
        """Whether a failing case, and the words in which it failed, meet the conditions."""
        return self.message in words.lower() and when.holds(self.when, case, features)

    def needs(self, outcome: Outcome, features: Collection[str]) -> list[str] | None:
        """If the cause is this outcome's symptom and some of these features, those features."""
        symptom = slug(outcome.symptom)
        if not self.broad or not f"{self.cause}-".startswith(f"{symptom}-"):
            return None
        rest, needs = f"{self.cause.removeprefix(symptom)}-", list[str]()
        for name in sorted(features, key=lambda name: (-len(name), name)):
            if f"-{slug(name)}-" in rest:
                rest, needs = rest.replace(f"-{slug(name)}-", "-"), [*needs, name]
        given = (name for name, wanted in self.when.items() if wanted is True)
        return sorted({*needs, *given} & set(features)) if rest == "-" else None

    def _read(self, path: Path, where: str) -> None:
        try:
            fields = typed.read_json(path, "a case")
            envelope = {key: fields.pop(key) for key in ENVELOPE if key in fields}
            state = {
                key: envelope[key] for key in ("before", "repeats", "autotune") if key in envelope
            }
            trial = {"law": envelope.get("law") or MATCHES, "case": fields}
            if "tensors" not in fields:  # a capture is not run, and only gives its conditions
                self.trial = typed.structure(Trial, trial | state, str(path))
            if not envelope.get("op"):
                raise UsageError(f'{path} is not a case: it needs an "op"')
            self.op, self.kernel = envelope["op"], self.kernel or str(envelope.get("kernel", ""))
            if self.by_case_alone:
                saved = envelope.get("when")
                self.when = saved if isinstance(saved, dict) else when.of_case(fields)
                when.validate(self.when, str(path))
        except UsageError as error:
            raise UsageError(f"{where}: case: {error}") from None


class Known:
    """The entries of a file. Without one, nothing is known."""

    def __init__(self, path: str | os.PathLike[str] | None = None) -> None:
        self._folder = Path(path or "").parent
        file = typed.structure(
            _File, {} if path is None else typed.read_toml(Path(path)), f"{path}"
        )
        self.entries = [
            Accepted(entry, self._folder, f"{path}: known {number}")
            for number, entry in enumerate(file.known, 1)
        ]

    def of(self, kernel: KernelReport) -> list[Accepted]:
        """The entries for this kernel, in its version and mode."""
        return [each for each in self.entries if self._applies(each, kernel)]

    def reason(self, kernel: KernelReport, finding: Finding) -> str | None:
        """Why this finding of a report is accepted of the kernel, if it is.

        A report has only one case of a finding. The others count as the run matched them.
        """
        words = "\n".join([finding.headline, *finding.details, finding.traceback])
        for each in (each for each in self.of(kernel) if each.cause == finding.cause):
            if finding.terms is not None:
                covered = finding.terms == each.terms
            else:
                whole = finding.failures == 1 or (finding.known is not None and not each.broad)
                covered = whole and each.describes(finding.trial.case, finding.needs, words)
            if covered:
                return each.reason
        return None

    def _applies(self, accepted: Accepted, kernel: KernelReport) -> bool:
        entry = accepted.entry
        place, release, name = _parts(entry.target)
        names = filter(None, {name, accepted.kernel})
        return (
            self._same_place(place, _parts(kernel.target)[0])
            and all(each.strip().lower() == kernel.name.lower() for each in names)
            and all(_admits(each, kernel.version) for each in {release, entry.version} if each)
            and entry.mode in (None, kernel.mode)
            and accepted.op in (None, kernel.op)
        )

    def _same_place(self, listed: str, actual: str) -> bool:
        """A path may be relative to the file or to the working folder, and may be a folder."""
        if engine := targets.built_in_name(listed.lower()):
            return engine == targets.built_in_name(actual)
        if not Path(actual).is_file():
            return listed.lower() == actual.lower()
        listed = listed.replace("\\", "/")
        places = (Path(listed).expanduser().resolve(), (self._folder / listed).resolve())
        return any(map(Path(actual).resolve().is_relative_to, places))


def _beside(folder: Path, name: str) -> Path:
    path = Path(name.strip().replace("\\", "/")).expanduser()
    return (
        path
        if os.access(path, os.F_OK) and not os.access(folder / path, os.F_OK)
        else folder / path
    )


def _what_to_add(cause: str, kernel: str) -> str:
    case = f'case = "reports/latest/cases/{kernel or "KERNEL"}-{cause}.json"'
    lines = [
        f"any fault can have the cause {cause}, so the entry must say which one it means. Add",
        f"  {case}",
        "(the file on its `Replay:` line in a run without the entry), or its conditions, as in",
        '  when = { head_size = 96, tokens = ">1000" }',
    ]
    return "\n".join(lines)


def _parts(target: str) -> tuple[str, str, str]:
    """`place[@release][:kernel]`."""
    place, _, name = target.strip().rpartition(":")
    place, name = (
        (place, name) if place and name.replace(".", "_").isidentifier() else (target.strip(), "")
    )
    engine, _, release = place.rpartition("@")
    is_release = engine and release[:1].isdigit() and not release.endswith(".py")
    return (engine, release, name) if is_release else (place, "", name)


def _admits(versions: str, version: str | None) -> bool:
    """Raises `ValueError` for `versions` that are no specifier."""
    from packaging.specifiers import SpecifierSet  # a worker imports this module, and may lack it

    versions = versions.strip()
    specifier = SpecifierSet(versions if versions[:1] in "<>=!~" else f"=={versions}")
    with contextlib.suppress(ValueError):  # a version such as "unknown"
        return specifier.contains(version or "", prereleases=True)
    return False


def _validate(entry: _Table, where: str) -> None:
    for key in ("target", "cause", "reason"):
        if not getattr(entry, key).strip():
            raise UsageError(f"{where}: {key} is empty")
    when.validate(entry.when, where)
    try:
        if targets.built_in_name(place := entry.target.strip().partition(":")[0]):
            targets.resolve(place)
    except UsageError as error:  # a folder here has the same name
        raise UsageError(f"{where}: {error}") from None
    for versions in filter(None, (entry.version, _parts(entry.target)[1])):
        try:
            _admits(versions, None)
        except ValueError:
            raise UsageError(
                f'{where}: {versions!r} is no version. Write "0.35.0", "0.35.*" or ">=0.30,<0.36"'
            ) from None
