"""How attention is cut into the jobs of jobs.cuh. That changes its speed and its rounding only."""

from __future__ import annotations

import functools
from typing import NamedTuple

from oracle.targets.cuda.common import ceil_div

HEADS_TOGETHER = 8  # KV heads: with more, too few blocks would share each in the L2 cache
LONGEST_JOB = 128  # tiles, so that a long sequence among short ones is shared too
MOST_PARTITIONS = 64
# Times, in units of one tile of keys.
JOB_START, JOIN = 2, 3


class Rows(NamedTuple):
    """The query rows of a job."""

    tokens: int
    heads: int


def _divisors(n: int, most: int) -> list[int]:
    return [each for each in range(1, max(min(n, most), 1) + 1) if n % each == 0]


@functools.lru_cache(4096)
def choose_rows(height: int, group: int, queries: int) -> Rows:
    """The shape of `height` rows that covers a group's queries with the fewest jobs."""
    shapes = [Rows(height // heads, heads) for heads in reversed(_divisors(group, height))]
    return min(shapes, key=lambda each: ceil_div(queries, each.tokens) / each.heads)


def heads_together(kv_heads: int) -> int:
    """How many KV heads of a sequence to work on at once, if each has several jobs."""
    return _divisors(kv_heads, HEADS_TOGETHER)[-1]


@functools.lru_cache(4096)
def choose_partitions(jobs: int, tiles: int, blocks: int) -> int:
    """Into how many parts to cut each job's tiles of keys, so that few blocks stand idle."""

    def time(parts: int) -> float:
        waves = ceil_div(jobs * parts, blocks)
        return waves * (ceil_div(tiles, parts) + JOB_START) + (JOIN + waves) * (parts > 1)

    most = max(min(4 * blocks // jobs, MOST_PARTITIONS), 1)
    return min(range(min(ceil_div(tiles, LONGEST_JOB), most), most + 1), key=time)
