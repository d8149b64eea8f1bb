"""The words and limits that the engine and the ranks share. No torch."""

from typing import NamedTuple

LAW = "equals one process"
MODES = ("round_robin", "zigzag")
SIZES = (2, 3, 4)
MAX_RANKS = 16
UNEVEN, EMPTY_RANK, PREFIX = "uneven shards", "a rank without tokens", "a cached prefix"


class Places(NamedTuple):
    """Where a kernel's ranks can run."""

    collective: bool  # or else a paged attention, inside our own collective
    device: str | None  # as a collective declares it
    gpus: int
    names: dict[str, str]  # of the devices
