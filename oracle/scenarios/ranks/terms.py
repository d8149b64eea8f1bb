"""The words and limits that the engine and the ranks share. No torch."""

LAW = "equals one process"
MODES = ("round_robin", "zigzag")
SIZES = (2, 3, 4)
MAX_RANKS = 16
UNEVEN, EMPTY_RANK, PREFIX = "uneven shards", "a rank without tokens", "a cached prefix"
