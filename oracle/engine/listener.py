"""What a run tells whoever is watching. Most methods do nothing unless overridden."""

from __future__ import annotations

from oracle.core.results import Finding, KernelReport, Report, Trial


class Listener:
    def earlier(self, kernel: KernelReport) -> list[Trial]:
        """The failures that earlier runs saved for this kernel. They run first."""
        return []

    def listed(self, report: Report) -> None:
        """The report names every kernel, and none has run yet."""

    def planned(self, kernel: KernelReport, cases: int) -> None:
        """A search of this many cases begins."""

    def advanced(self, kernel: KernelReport) -> None:
        """One more case of the plan has run."""

    def printed(self, kernel: KernelReport, text: str) -> None:
        """The kernel printed this in a replay. It is shown, as if it had run in this process."""
        print(text.rstrip("\n"))

    def failing(self, kernel: KernelReport, facts: str) -> None:
        """The kernel's first failure was seen, and is being shrunk."""

    def found(self, kernel: KernelReport, finding: Finding) -> None:
        """A finding is complete."""

    def finished(self, kernel: KernelReport, report: Report) -> None:
        """The kernel has its verdict."""
