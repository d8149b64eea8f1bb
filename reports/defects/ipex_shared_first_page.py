"""IPEX 2.8.0 on a CPU: decode raises "Sliding window unsupported" when there is no window.

It does so if four sequences begin with the same page, as under prefix caching, and there are many
heads to a thread. The same call works with a window that hides nothing.
"""

from _verdict import verdict

import torch

from _ipex_calls import VERSION, PagedAttention, ints

torch.set_num_threads(1)
q, k, v = torch.zeros(4, 8, 64), torch.ones(5, 8, 16, 64), torch.ones(5, 8, 16, 64)
table, lengths = ints([0, 1], [0, 2], [0, 3], [0, 4]), ints(17, 17, 17, 17)


def decode(window):
    out = torch.zeros_like(q)
    try:
        PagedAttention.single_query_cached_kv_attention(
            out, q, k, v, ints(*range(8)), 1.0, table, lengths, 16, 17, None, window
        )
    except RuntimeError as error:
        if "Sliding window" not in str(error):
            raise
        print(f"It raised: {error}")
    return out[0, 0, 0]


print(f"With a window of 100 the output is {decode(100):.6g}")
verdict(f"{VERSION}: the output without a window", decode(-1), 1)
