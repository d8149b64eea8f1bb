"""The ways in which a call can end other than well."""

from __future__ import annotations

from typing import Any


class Violation(AssertionError):
    """A kernel broke a law.

    Failures with the same `symptom` may have one cause; failures with different ones are kept
    apart. `evidence` holds what an explanation may need, by name.
    """

    def __init__(
        self, kind: str, facts: str, *, symptom: str = "", trace: str = "", **evidence: Any
    ) -> None:
        super().__init__(facts)
        self.kind = kind
        self.facts = facts
        self.symptom = symptom or kind.replace(" ", "-")
        self.trace = trace
        self.evidence = evidence
