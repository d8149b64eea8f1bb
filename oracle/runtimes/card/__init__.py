"""What the oracle does to an NVIDIA card: it holds up streams, soils memory and plants errors."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from pathlib import Path

import torch

from oracle.declare import UsageError
from oracle.runtimes import nvrtc
from oracle.runtimes.nvrtc.bindings import driver

_NAP_SECONDS = 1e-5
_MOST_TO_FILL = 2**26  # of a free block, whose start is handed out first


@functools.cache
def unreachable() -> str | None:
    """Why none of this can be done here, if it cannot."""
    if torch.version.hip:
        return "it needs an NVIDIA GPU"
    try:
        _fill_shared(0)
    except (UsageError, RuntimeError) as error:  # there is no NVRTC, or none for this chip
        return str(error).splitlines()[0]
    return None


@functools.cache
def _kernel(name: str) -> nvrtc.Kernel:
    return nvrtc.Kernel(Path(__file__).with_name("card.cu"), f"oracle_{name}")


@functools.cache
def _anchor() -> torch.Tensor:
    """Tells a launch which device it is for."""
    return torch.empty(0, device="cuda")


class Gate:
    """Holds up the work that is queued on a stream until the host lets it go."""

    def __init__(self) -> None:
        self._flags = torch.ones(2, dtype=torch.int32).pin_memory()
        with self.closed(torch.cuda.current_stream(), 0):  # loading a kernel may wait for others
            pass

    @contextlib.contextmanager
    def closed(self, stream: torch.cuda.Stream, seconds: float) -> Iterator[None]:
        """It gives way after `seconds` on the card, since the host may be waiting for it."""
        torch.cuda.synchronize()
        self._flags.zero_()
        with torch.cuda.stream(stream):
            _kernel("gate")(self._flags, round(seconds / _NAP_SECONDS), _anchor(), grid=1, block=1)
        try:
            yield
        finally:
            self._flags[0] = 1

    @property
    def gave_way(self) -> bool:
        return bool(self._flags[1])


def soil(byte: int) -> None:
    """Fill the shared memory, and the blocks that torch will hand out next, with this byte."""
    # With these two given back, the allocator need not fetch clean memory from the driver.
    torch.empty(2**20, dtype=torch.uint8, device="cuda")
    torch.empty(_MOST_TO_FILL, dtype=torch.uint8, device="cuda")
    stream = torch.cuda.current_stream().cuda_stream
    for address, size in _free_blocks():
        driver("cuMemsetD8Async", address, byte, min(size, _MOST_TO_FILL), stream)
    _fill_shared(byte)


def _fill_shared(byte: int) -> None:
    size, blocks = _shared_memory()
    fill = _kernel("fill_shared")
    fill(byte * 0x01010101, size // 4, _anchor(), grid=2 * blocks, block=1024, shared=size)


@functools.cache
def _shared_memory() -> tuple[int, int]:
    """The most bytes that a block can have, and the number of multiprocessors."""
    card = torch.cuda.get_device_properties()
    return getattr(card, "shared_memory_per_block_optin", 48 * 2**10), card.multi_processor_count


def _free_blocks() -> Iterator[tuple[int, int]]:
    """The address and size of each. Those of a captured graph are still its own."""
    device = torch.cuda.current_device()
    native = torch.cuda.get_allocator_backend() == "native"  # no other lists its blocks
    for segment in torch.cuda.memory_snapshot() if native else ():
        if segment["device"] == device and not any(segment["segment_pool_id"]):
            for block in segment["blocks"]:
                if block["state"] == "inactive":
                    yield block["address"], block["size"]


def plant(tool: str) -> None:
    """Make the error that this tool of compute-sanitizer must report."""
    with contextlib.suppress(RuntimeError):
        _kernel(f"plant_{tool}")(torch.empty(1, dtype=torch.int32, device="cuda"), grid=1, block=64)
        torch.cuda.synchronize()
