"""Surrounds each call of the kernel, and says how it ended."""

from __future__ import annotations

import contextlib
import os
import re
import traceback
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager

import torch
from torch import Tensor

from oracle.core.buffer import Buffer
from oracle.core.caller import flattened
from oracle.core.case import Case
from oracle.core.memory import Memory
from oracle.core.violation import Violation
from oracle.declare import Unsupported, UsageError
from oracle.engine.worker.hygiene import Defaults, capped, footprint, poisoned_heap
from oracle.engine.worker.loading import user_frames
from oracle.engine.worker.turns import gpu_turn
from oracle.runtimes.frameworks import Torch
from oracle.runtimes.interpreters import Fault, OutOfBounds, watch

_OUT_OF_MEMORY = re.compile(
    r"CUDA (error: )?out of memory|can't allocate memory|Cannot allocate memory|std::bad_alloc"
    r"|RESOURCE_EXHAUSTED: Out of memory|CUBLAS_STATUS_ALLOC_FAILED|CUDA_ERROR_OUT_OF_MEMORY"
)
_MESSAGE_LENGTH = 400
_MOST_TO_COPY = 2**28


class Interpreted(BaseException):
    """The kernel runs in an interpreter, and the plan was made for hardware."""


class KernelOutOfMemory(MemoryError):
    """It was the kernel's own request that failed."""

    def __init__(self, error: BaseException) -> None:
        super().__init__(str(error) or type(error).__name__)
        self.trace = _trace(error)


def _trace(error: BaseException) -> str:
    lines = [*traceback.format_list(user_frames(error)), *traceback.format_exception_only(error)]
    return "".join(["Traceback (most recent call last):\n", *lines])[-20_000:]


def out_of_memory(error: BaseException) -> bool:
    known = isinstance(error, MemoryError | torch.OutOfMemoryError)
    return known or (isinstance(error, RuntimeError) and bool(_OUT_OF_MEMORY.search(str(error))))


class Runner:
    """`announce(case)` is called before the kernel's code runs, and `announce(None)` after."""

    def __init__(
        self,
        framework: Torch,
        announce: Callable[[Case | None], None],
        defaults: Defaults | None = None,
    ) -> None:
        self.framework = framework
        self.device = framework.memory_device
        self.kept: dict[str, Buffer] = {}
        self.needs_restart = False
        self.alone = self.took_turn = False  # of cases that take gigabytes of a GPU
        self._first_footprint = 0
        self._announce = announce
        self._defaults = defaults or Defaults()

    def send(self, tensor: Tensor) -> object:
        return self.framework.send(tensor)

    def receive(self, returned: object) -> list[object]:
        return [self.framework.receive(each) for each in flattened(returned)]

    @contextlib.contextmanager
    def guard(self, case: Case, memory: Memory) -> Iterator[None]:
        lazy = case.huge and self.device.type == "cpu"
        copied = lazy and self.framework.copies  # and XLA aborts if it is refused memory
        if copied and sum(each.nbytes for each in memory.tensors.values()) > _MOST_TO_COPY:
            raise MemoryError("the pool is too large to copy")
        process = os.getpid()
        self._announce(case)
        try:
            cap = capped() if lazy and not copied else contextlib.nullcontext()
            with watch(memory.tensors), poisoned_heap(memory), cap, self._defaults.applied():
                yield
                self._settle()
        except (Unsupported, UsageError, Interpreted):
            raise
        except OutOfBounds as error:
            symptom = f"out-of-bounds-{error.access}"
            raise Violation("out of bounds", str(error), symptom=symptom, access=error) from None
        except Fault as fault:
            words = traceback.format_exception_only(fault.__cause__) if fault.__cause__ else []
            trace = "".join(words)[-20_000:]
            raise Violation(fault.kind, fault.facts, symptom=fault.symptom, trace=trace) from None
        except BaseException as error:
            self.needs_restart = not self._healthy()
            if out_of_memory(error):
                raise KernelOutOfMemory(error) from None
            raise self._blame(error) from None
        finally:
            if os.getpid() != process:  # the kernel has forked, and its child has come back too
                os._exit(0)
            self._announce(None)
            self._first_footprint = self._first_footprint or footprint(self.device)

    def gained(self) -> int:
        """The bytes that the process has come to hold since the kernel's first call."""
        return footprint(self.device) - self._first_footprint if self._first_footprint else 0

    def exclusive(self, case: Case) -> AbstractContextManager[None]:
        """A pool of gigabytes takes real memory on a GPU, so the workers take turns."""
        crowded = self.device.type == "cuda" and case.gigabytes
        self.took_turn |= crowded
        return gpu_turn(self.alone) if crowded else contextlib.nullcontext()

    def _blame(self, error: BaseException) -> Violation:
        trace, name = _trace(error), type(error).__name__
        text = next(filter(str.strip, str(error).splitlines()), "")[:_MESSAGE_LENGTH]
        if self.needs_restart:
            return Violation("crash", f"The kernel brought the device down: {text}", trace=trace)
        if isinstance(error, SystemExit):
            facts = f"The kernel tried to exit the process, with status {error.code}."
            return Violation("exception", facts, symptom="exits", trace=trace)
        facts = f"The kernel raised {name}: {text}" if text else f"The kernel raised {name}."
        return Violation("exception", facts, symptom=f"raises-{name}", trace=trace)

    def _settle(self) -> None:
        """Wait for the device. A launch that failed leaves an error for the next one to raise."""
        if self.device.type == "cuda":
            torch.zeros(1, device=self.device)
        self.framework.synchronize()

    def _healthy(self) -> bool:
        """False after a sticky error, or a graph capture that was left open."""
        with contextlib.suppress(Exception):  # takes away an error that is not sticky
            self._settle()
        try:
            self.framework.synchronize()
        except Exception:
            return False
        if self.device.type != "cuda":
            return True
        return torch.cuda.current_stream() == torch.cuda.default_stream()
