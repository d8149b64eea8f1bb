"""When memory runs out, whether this process may be the reason. Others may share the machine."""

from __future__ import annotations

import contextlib
import os
import resource
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import torch

from oracle.core.results import Outcome
from oracle.engine.worker.hygiene import has_room
from oracle.engine.worker.runner import Runner

_PARTS = 32  # if 16 workers fill a memory by leaking, the fullest holds twice such a part


def large_gain(runner: Runner) -> int:
    """The bytes that the process has gained, or 0 if they are too few to have filled a memory.

    With a GPU only its memory counts, since the host's grows with each variant that is compiled.
    """
    gained = runner.gained()
    if runner.device.type == "cuda":
        gained = min(gained, torch.cuda.memory_allocated())
        capacity = torch.cuda.get_device_properties(runner.device).total_memory
    else:
        capacity = _of_host()
    return gained if gained * _PARTS >= capacity else 0


def confirmed(attempt: Callable[[], Outcome], device: torch.device) -> Outcome:
    """A kernel's own request counts as failed only if it fails again while there is room."""
    outcome = attempt()
    if outcome.status != "out of memory" or not outcome.kind:
        return outcome
    return attempt() if has_room(device) else replace(outcome, kind="")


def _of_host() -> int:
    """The least of the machine's memory and the limits on this process and its container."""
    limits = [os.sysconf("SC_PHYS_PAGES") * resource.getpagesize()]
    limits += [resource.getrlimit(each)[0] for each in (resource.RLIMIT_AS, resource.RLIMIT_DATA)]
    with contextlib.suppress(OSError, ValueError):  # it says "max" if there is none
        limits.append(int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return min(each for each in limits if each != resource.RLIM_INFINITY)
