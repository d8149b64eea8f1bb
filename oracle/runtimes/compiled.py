"""How a target says that it compiled for a chip that is not here."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Literal

__all__ = ["Depth", "as_far_as", "chips", "compiling", "for_chip", "launch_skipped", "skipped"]

# How far an interpreted Triton launch is compiled. "resources" adds threads and shared memory.
Depth = Literal["front end", "resources", "whole"]

WHOLE_LAW = "compiled whole"  # as "matches the reference", with all the stages of the compiler

chips: set[str] = set()
skipped = 0
depth: ContextVar[Depth] = ContextVar("depth", default="resources")
listeners: list[Callable[[bool], None]] = []  # told when a compiler starts, and when it ends


def for_chip(name: str) -> None:
    """The kernel has been compiled for this chip. The report lists it under `compiled_for`."""
    chips.add(name)


def launch_skipped() -> None:
    """A launch was compiled and not run. The check is then `compiled only`, and judges no value."""
    global skipped
    skipped += 1


@contextlib.contextmanager
def as_far_as(stage: Depth) -> Iterator[None]:
    token = depth.set(stage)
    try:
        yield
    finally:
        depth.reset(token)


@contextlib.contextmanager
def compiling() -> Iterator[None]:
    """Time that is the compiler's, in the middle of a kernel's call."""
    for listener in listeners:
        listener(True)
    try:
        yield
    finally:
        for listener in listeners:
            listener(False)
