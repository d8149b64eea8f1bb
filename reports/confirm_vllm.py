"""vLLM's two findings, shown with closed forms and none of the oracle's references or judge.

The oracle only loads the release's kernel files and, without a GPU, repairs the interpreter.
"""

import importlib
import math

import torch

from oracle.runtimes import interpreters, releases

ON_GPU = torch.cuda.is_available()
interpreters.prepare(not ON_GPU, lambda: None)
releases.request("vllm", "0.35.0")
vllm = importlib.import_module("oracle.targets.vllm")
torch.set_default_device("cuda" if ON_GPU else "cpu")


def last_row(queries: int) -> float:
    """Three keys with logit 0 and value 1, an ALiBi slope of 1, and a sink of 0."""
    q = torch.zeros(queries, 1, 32, dtype=torch.float16)
    cache, out = torch.ones(1, 16, 1, 32, dtype=torch.float16), torch.empty_like(q)
    vllm.unified_attention(
        q=q,
        k=cache,
        v=cache,
        out=out,
        cu_seqlens_q=torch.tensor([0, queries], dtype=torch.int32),
        max_seqlen_q=queries,
        seqused_k=torch.tensor([3], dtype=torch.int32),
        max_seqlen_k=3,
        softmax_scale=1.0,
        causal=True,
        window_size=(-1, -1),
        block_table=torch.zeros(1, 8, dtype=torch.int32),
        softcap=0,
        q_descale=None,
        k_descale=None,
        v_descale=None,
        alibi_slopes=torch.ones(1),
        sinks=torch.zeros(1),
    )
    return out[-1, 0, 0].item()


def merged_with_an_empty_side() -> float:
    """Side a is all ones. Side b has no keys, and its output was never written."""
    ones, lse, out = torch.ones(1, 1, 32), torch.zeros(1, 1), torch.empty(1, 1, 32)
    vllm.merge_attn_states(out, ones, lse, ones * math.nan, lse - math.inf)
    return out[0, 0, 0].item()


mass = 1 + math.exp(-1) + math.exp(-2)
print(f"vLLM {vllm.VERSION}, {torch.cuda.get_device_name() if ON_GPU else 'interpreted'}")
print(f"ALiBi with a sink: the last token should give {mass / (mass + 1):.4f}")
print(f"  it gives {last_row(1):.4f} as a decode, and {last_row(2):.4f} in a chunk of 2")
print(f"A merge with an empty side should give 1, and gives {merged_with_an_empty_side()}")
