"""How a decode is cut up. That changes its speed and its rounding, and nothing else."""

from __future__ import annotations

import functools
from typing import NamedTuple

from oracle.targets.cuda.common import ceil_div

TILE, TILE_HEADS = 16, 8  # as in the kernel
WARPS = 4  # of a block

LONGEST_WALK = 2048  # tokens of one warp, so that a long sequence among short ones is shared too
# Times, in units of one tile of each warp on a full card.
WARP_START, REDUCTION = 1.5, 2.0


class Plan(NamedTuple):
    team: int  # warps that share a partition
    partitions: int
    least_size: int  # of a partition, where a sequence is shorter than planned for


def blocks_per_sm(head_bytes: int) -> int:
    """A smaller tile needs fewer registers, and more warps to keep as many bytes under way."""
    return 2 if head_bytes > 128 else 4


@functools.lru_cache(4096)
def choose_plan(tasks: int, max_keys: int, resident: int, most_partitions: int) -> Plan:
    """The quickest way to share each task among warps, of which the card holds `resident`."""
    tiles = ceil_div(max_keys, TILE)

    def time(warps: int) -> float:
        waves, rest = divmod(tasks * warps / resident, 1)
        waves += rest and (1 + rest) / 2  # a tile takes half as long even on an empty card
        return waves * (ceil_div(tiles, warps) + WARP_START) + REDUCTION * (warps > WARPS)

    most = WARPS * max(most_partitions, 1)
    fewest = min(ceil_div(max_keys, LONGEST_WALK), most)
    choices = (1, 2, *range(WARPS, min(fewest + resident, most) + 1, WARPS))
    warps = min((each for each in choices if each >= fewest), key=time)
    team, waves = min(warps, WARPS), max(ceil_div(tasks * warps, resident), 1)
    return Plan(team, warps // team, min(waves, ceil_div(tiles, warps)) * team * TILE)
