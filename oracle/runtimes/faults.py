"""What an interpreter or a compiler objects to."""


class Fault(Exception):
    """What would go wrong on the chip, whatever the results here. `kind` is that of a finding."""

    def __init__(self, kind: str, symptom: str, facts: str) -> None:
        super().__init__(kind, symptom, facts)
        self.kind, self.symptom, self.facts = kind, symptom, facts

    def __str__(self) -> str:
        return self.facts
