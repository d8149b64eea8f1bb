"""How a target says that it compiled for a chip that is not here."""

from __future__ import annotations

__all__ = ["chips", "for_chip", "launch_skipped", "skipped"]

chips: set[str] = set()
skipped = 0


def for_chip(name: str) -> None:
    """The kernel has been compiled for this chip. The report lists it under `compiled_for`."""
    chips.add(name)


def launch_skipped() -> None:
    """A launch was compiled and not run. The check is then `compiled only`, and judges no value."""
    global skipped
    skipped += 1
