"""A decode step of the gated delta rule, in place on a pool of states."""

from __future__ import annotations

from torch import Tensor

from oracle.declare import DTYPES, Unsupported, UsageError, dtype_name, kernel
from oracle.runtimes.nvrtc import Kernel
from oracle.targets.cuda.common import PROMISES, SOURCES, ceil_div, expect, is_aligned, rows

STEP = Kernel(SOURCES / "delta.cu", "delta_step")
BLOCK, CHUNKS = 64, 4  # threads; and a thread's chunks of 4 lanes, as in the kernel
MAX_KEY_SIZE, MAX_SEQS = 512, 2**16 - 1
NO_ROWS = None, 0, 0


@kernel(
    "delta_rule",
    dtypes=DTYPES,
    promises=[*PROMISES, "batch_invariant", "page_invariant"],
    padding_slot=-1,
    max_beta=2,
)
def delta_rule(
    q: Tensor, k: Tensor, v: Tensor, beta: Tensor, log_decay: Tensor,
    state: Tensor, state_slots: Tensor,
    *,
    out: Tensor, scale: float, l2norm: bool = False, has_state: Tensor | None = None,
) -> None:  # fmt: skip
    """Fill `out` and update `state`, for one token a sequence. A negative slot is padding."""
    expect("q", q, (None, None, None), DTYPES)
    (seqs, k_heads, key_size), dtype = q.shape, dtype_name(q.dtype)
    expect("k", k, q.shape, [dtype])
    expect("v", v, (seqs, None, None), [dtype])
    _, heads, value_size = v.shape
    expect("out", out, v.shape, [dtype])
    expect("beta", beta, (seqs, heads), [dtype, "float32"])
    expect("log_decay", log_decay, (seqs, heads), ["float32"])
    expect("state", state, (None, heads, value_size, key_size), [dtype, "float32"])
    expect("state_slots", state_slots, [seqs], ["int32"])
    expect("has_state", has_state, [seqs], ["bool"])
    if not k_heads or heads % k_heads:
        raise UsageError(f"{k_heads} heads of k do not divide {heads} heads of v")
    if key_size > MAX_KEY_SIZE:
        raise Unsupported(f"keys have at most {MAX_KEY_SIZE} lanes, not {key_size}")
    if seqs > MAX_SEQS:
        raise Unsupported(f"a step has at most {MAX_SEQS} sequences, not {seqs}")

    team = max(1 << (ceil_div(key_size, 4 * CHUNKS) - 1).bit_length(), 4)
    betas = (rows(beta), NO_ROWS) if beta.dtype == q.dtype else (NO_ROWS, rows(beta))
    pool = state, *state.stride()[:3], state_slots, has_state
    STEP(
        *(rows(q), rows(k), rows(v), (*betas, rows(log_decay)), pool, rows(out)),
        *(heads // k_heads, key_size, value_size, float(scale), bool(l2norm)),
        grid=(ceil_div(value_size * team, BLOCK), heads, seqs),
        block=BLOCK,
        defines={
            "DTYPE": dtype,
            "STATE_DTYPE": dtype_name(state.dtype),
            "ALIGNED": is_aligned(4, q, k, state),
            "TEAM": team,
        },
        early=True,
    )
