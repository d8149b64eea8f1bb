"""The gate's outcome, for a terminal and for a pull request."""

from __future__ import annotations

from dataclasses import dataclass

from oracle.report import grid, markdown
from oracle.report.gate.evidence import State
from oracle.report.text import printable

MARK = "## Kernel oracle"  # how each summary begins
_MARKS = {"MET": "✅", "UNMET": "❌", "unmet": "⚪"}


@dataclass(frozen=True)
class Gate:
    """A report that cannot be read may hold a finding, so it closes the gate."""

    states: list[State]
    unreadable: list[str]

    @property
    def passed(self) -> bool:
        demanded = [each for each in self.states if each.demanded]
        return bool(demanded) and not self.unreadable and not any(x.reasons for x in demanded)

    @property
    def headline(self) -> str:
        demanded = [each for each in self.states if each.demanded]
        met = sum(not each.reasons for each in demanded)
        parts = [f"{met} of {len(demanded)} required rows are met"]
        if others := sum(bool(each.reasons) for each in self.states if not each.demanded):
            parts.append(f"{others} more {'is' if others == 1 else 'are'} unmet")
        if self.unreadable:
            parts.append("not every report could be read")
        return f"The gate {'passes' if self.passed else 'fails'}: {'; '.join(parts)}."

    def text(self) -> str:
        lines = []
        for state in self.states:
            aside = f"  ({_standing(state)})" if not state.demanded else ""
            lines.append(f"{_status(state).upper():5}  {state.row.name}{aside}")
            lines += [f"       {' '.join(line.split())}" for line in _details(state)]
        lines += [f"ERROR  {error}" for error in self.unreadable]
        return printable("\n".join([*lines, "", self.headline]))

    def markdown(self) -> str:
        rows = [
            [
                f"{_MARKS[_status(state)]} {_status(state).lower()}",
                markdown.text(state.row.name),
                markdown.text(f"{state.row.target}: {state.row.demand}"),
                _standing(state),
                "<br>".join(map(markdown.text, _details(state))),
            ]
            for state in self.states
        ]
        table = markdown.table(["State", "Row", "Demands", "Standing", "Evidence or reason"], rows)
        errors = [f"❌ {markdown.text(error)}" for error in self.unreadable]
        return "\n\n".join([MARK, f"**{self.headline}**", table, *errors]) + "\n"


def _status(state: State) -> str:
    return "MET" if not state.reasons else "UNMET" if state.demanded else "unmet"


def _standing(state: State) -> str:
    if not state.row.required:
        return "not required"
    return "required" if state.demanded else "not demanded here"


def _details(state: State) -> list[str]:
    known = [
        f"known finding in {name}, {finding.failures:,} of {cases:,} cases:"
        f" {finding.headline} [{cause}] {finding.known}"
        for (name, cause, _), (finding, cases) in state.known.items()
    ]
    gaps: dict[str, list[str]] = {}
    for run in state.evidence:
        for gap in grid.gaps(run.kernel):
            gaps.setdefault(gap, []).append(run.kernel.name)
    caveats = [*known, *_grouped(gaps)]
    if state.reasons:
        return [*_grouped(state.reasons), *caveats]
    kinds: dict[str, list[str]] = {}
    for run in state.evidence:
        kernel = run.kernel
        facts = [
            f"{kernel.mode} on {kernel.device}",
            f"{run.report.effort} effort",
            kernel.version and f"version {kernel.version}",
            run.shard[1] > 1 and f"{run.shard[1]} shards",
            run.report.started[:10],
        ]
        kinds.setdefault(", ".join(each for each in facts if each), []).append(kernel.name)
    return [*_grouped(kinds), *caveats]


def _grouped(kernels: dict[str, list[str]]) -> list[str]:
    """Each line, with the kernels that it is true of."""
    return [f"{line} ({', '.join(names)})" if names else line for line, names in kernels.items()]
