"""RMS norm of each head of the queries and keys, in place and in one launch."""

from __future__ import annotations

from torch import Tensor

from oracle.declare import DTYPES, dtype_name, kernel
from oracle.runtimes.nvrtc import Kernel
from oracle.targets.cuda.common import PROMISES, SOURCES, ceil_div, expect, is_aligned, rows

NORM = Kernel(SOURCES / "norm.cu", "qk_norm")
BLOCK = 256


@kernel("qk_norm", dtypes=DTYPES, promises=[*PROMISES, "batch_invariant"])
def qk_norm(
    q: Tensor, k: Tensor, q_weight: Tensor, k_weight: Tensor, *, eps: float, k_eps: float
) -> None:
    """x = x / sqrt(mean(x^2) + eps) * weight, computed in float32 and rounded once."""
    expect("q", q, (None, None, None), DTYPES)
    (tokens, q_heads, head_size), dtype, lanes = q.shape, dtype_name(q.dtype), 16 // q.itemsize
    expect("k", k, (tokens, None, head_size), [dtype])
    expect("q_weight", q_weight, [head_size], [dtype])
    expect("k_weight", k_weight, [head_size], [dtype])
    team = min(1 << (ceil_div(head_size, lanes) - 1).bit_length(), 32)
    sizes = {"Q_HEADS": q_heads, "KV_HEADS": k.shape[1], "HEAD": head_size, "TEAM": team}
    NORM(
        *((rows(q), q_weight, float(eps)), (rows(k), k_weight, float(k_eps)), tokens),
        grid=ceil_div(tokens * (q_heads + k.shape[1]) * team, BLOCK),
        block=BLOCK,
        defines={"DTYPE": dtype, **sizes, "ALIGNED": is_aligned(lanes, q, k, q_weight, k_weight)},
    )
