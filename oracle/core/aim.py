"""How a plan asks any op for a case with a certain count."""

from __future__ import annotations

from collections.abc import Sequence
from random import Random

FIRST_VARIATION = 100  # the attempts at an index vary its case from this number on


class OutOfReach(Exception):
    """The case cannot have the count that it is aimed at."""


class Aim(Random):
    """Draws as `Random` does, and carries wishes that `sizes.edgy` and `sizes.utmost` grant.

    Every op draws its counts through those two, so none needs to know of this class.
    """

    count: int | None = None  # for the case's extreme axis
    beside: Sequence[int] = ()  # further counts, for an op that can pack them into one batch
    tiles: Sequence[int] = ()  # any other count may fall on or beside their multiples

    def take(self, most: int) -> int | None:
        """The count, to the first who asks. `most` is the largest that is legal and affordable."""
        count, self.count = self.count, None
        if count and count > most:
            raise OutOfReach
        return count
