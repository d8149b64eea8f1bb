"""vLLM 0.36.0: Triton attention weighs a sink wrongly under ALiBi, except in a decode.

The bias is counted from a chunk's first token and not from the query. That shift cancels in a
softmax, but not against a sink. Here: three keys with logit 0 and value 1, slope 1 and sink 0.
"""

from _verdict import verdict

import math

import torch

from _kernel_files import ints, load

attention = load("vllm.v1.attention.ops.triton_unified_attention", "unified_attention")

q, out = torch.zeros(2, 2, 1, 32).half()
cache, table = torch.ones(1, 16, 1, 32).half(), ints([0] * 8)
batch = ints(0, 2), 2, ints(3), 3  # two queries on three keys
attention(
    q,
    cache,
    cache,
    out,
    *batch,
    1.0,
    True,
    (-1, -1),
    table,
    0,
    None,
    None,
    None,
    alibi_slopes=torch.ones(1),
    sinks=torch.zeros(1),
)

mass = 1 + math.exp(-1) + math.exp(-2)
verdict("the last query's output", out[1, 0, 0], mass / (mass + 1))
