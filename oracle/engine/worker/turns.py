"""Cases that take gigabytes of a GPU wait their turn, among all of this user's processes."""

from __future__ import annotations

import contextlib
import fcntl
import gc
import itertools
import os
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import IO

import torch

_SHARE = 20 * 2**30  # few such cases need more, and those may have to run again alone
_LITTLE = 2**28  # bytes that a process may go on holding
_POLL_SECONDS = 0.002


@contextlib.contextmanager
def gpu_turn(alone: bool) -> Iterator[None]:
    """One share of the GPU's memory, or all of them. Afterwards the memory is given back."""
    gpu = torch.cuda.get_device_properties(torch.cuda.current_device())
    with shares_of(str(gpu.uuid), max(gpu.total_memory // _SHARE, 1), alone):
        try:
            yield
        finally:
            if torch.cuda.memory_allocated() > _LITTLE:
                gc.collect()  # a failure's traceback holds the buffers in a cycle
            with contextlib.suppress(RuntimeError):  # after a device fault
                torch.cuda.empty_cache()


@contextlib.contextmanager
def shares_of(name: str, count: int, alone: bool) -> Iterator[None]:
    """Whoever waits holds the gate, so that nobody overtakes a process that needs every share."""
    with contextlib.ExitStack() as files:
        gate, *shares = (files.enter_context(_lock_file(name, x)) for x in range(count + 1))
        fcntl.flock(gate, fcntl.LOCK_EX)
        if alone:
            for share in shares:
                fcntl.flock(share, fcntl.LOCK_EX)
        else:
            next(filter(_take, itertools.cycle(shares)))
        gate.close()
        yield


def _take(share: IO[str]) -> bool:
    try:
        fcntl.flock(share, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        time.sleep(_POLL_SECONDS)
        return False
    return True


def _lock_file(name: str, number: int) -> IO[str]:
    folder = Path(tempfile.gettempdir())
    return (folder / f"kernel-oracle-{os.getuid()}-{name}-{number}.lock").open("a")
