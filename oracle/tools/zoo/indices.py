"""Plain kernels of index arithmetic: context parallelism and the TPU's page sizes."""

from __future__ import annotations

import torch
from torch import Tensor

from oracle.tools.zoo.entry import Plain, Steps


def owners(s: Steps, tokens: int, ranks: int, device: torch.device) -> Tensor:
    """The rank that holds each token."""
    s.tokens = tokens
    s.t = torch.arange(tokens, device=device)
    if s.cp_mode == "round_robin":
        s.owner = s.t % ranks
    else:
        s.blocks = torch.arange(2 * ranks, device=device)
        s.sizes = tokens // (2 * ranks) + (s.blocks < tokens % (2 * ranks))
        s.owner = s.blocks.minimum(s.blocks.flip(0)).repeat_interleave(s.sizes)
    return s.owner


def cp_split(s: Steps) -> Tensor:
    s.mine = (owners(s, len(s.x), s.ranks, s.x.device) == s.rank).nonzero()[:, 0]
    return s.x[s.mine]


def cp_gather(s: Steps) -> Tensor:
    s.joined = torch.cat(s.shards)
    s.order = owners(s, len(s.joined), len(s.shards), s.joined.device).argsort(stable=True)
    return s.joined[s.order.argsort()]


def cp_query_lens(s: Steps) -> tuple[Tensor, Tensor]:
    s.ends = s.query_lens.cumsum(0)
    s.starts = s.ends - s.query_lens
    s.ahead = s.ranks - 1 - s.rank
    s.counts = (s.ends + s.ahead) // s.ranks - (s.starts + s.ahead) // s.ranks
    s.kept = s.counts.nonzero()[:, 0]
    return s.counts[s.kept].int(), s.kept.int()


def power_of_two(n: int) -> int:
    """The least one that is at least n."""
    return 1 << max(n - 1, 0).bit_length()


def tpu_page_size(s: Steps) -> int:
    s.long = s.max_model_len > 8192
    s.rounded = power_of_two(s.max_model_len)
    return 16 if s.long else min(max(s.rounded // 16, 16), 256)


def tpu_min_page_size(s: Steps) -> int:
    s.pages = s.table_entries // s.max_seqs
    s.least = -(-s.max_model_len // s.pages)
    return power_of_two(s.least)


def tpu_max_seqs(s: Steps) -> int:
    s.pages = -(-s.max_model_len // s.page_size)
    return s.table_entries // s.pages


def tpu_page_bytes(s: Steps) -> int:
    s.packing = 32 // s.bits
    s.heads = 2 * s.kv_heads + -2 * s.kv_heads % s.packing
    s.lanes = s.head_size + -s.head_size % 128
    return s.page_size * s.heads * s.lanes * s.bits // 8


_DEFAULTS = {"cp_mode": "round_robin", "table_entries": 2**17}
SPLIT = Plain("cp_split", cp_split, "x rank ranks", _DEFAULTS)
GATHER = Plain("cp_gather", cp_gather, "shards", _DEFAULTS)
QUERY_LENS = Plain("cp_query_lens", cp_query_lens, "query_lens rank ranks")
PAGE_SIZE = Plain("tpu_page_size", tpu_page_size, "max_model_len")
MIN_PAGE_SIZE = Plain("tpu_min_page_size", tpu_min_page_size, "max_model_len max_seqs", _DEFAULTS)
MAX_SEQS = Plain("tpu_max_seqs", tpu_max_seqs, "max_model_len page_size", _DEFAULTS)
PAGE_BYTES = Plain("tpu_page_bytes", tpu_page_bytes, "page_size kv_heads head_size bits")
