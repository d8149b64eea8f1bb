"""IPEX's paged attention on one sequence. Run these scripts with the Python of ci/ipex-env.sh."""

import intel_extension_for_pytorch as ipex
import torch

VERSION = f"IPEX {ipex.__version__}"
PagedAttention = ipex.llm.modules.PagedAttention


def ints(*values):
    return torch.tensor(values, dtype=torch.int32)


def decode(q, k, v, length, **options):
    """q is [1, heads, head], and the caches [pages, 1, page_size, head], with pages in order."""
    out, table, heads = torch.zeros_like(q), ints(list(range(len(k)))), ints(*[0] * q.shape[1])
    PagedAttention.single_query_cached_kv_attention(
        out, q, k, v, heads, 1.0, table, ints(length), k.shape[2], length, None, **options
    )
    return out
