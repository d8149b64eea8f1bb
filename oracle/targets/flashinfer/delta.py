"""FlashInfer's gated delta rule, which is written in the CuTe DSL."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from oracle.declare import kernel
from oracle.runtimes.forms import first_states, store_states
from oracle.targets.flashinfer.common import GPU, api, needs_cute_dsl, refusals

delta = functools.partial(kernel, "delta_rule", **GPU, head_sizes=[128])
# A prefill holds a chunk's triangular inverse in float16, whatever the dtype.
prefill = functools.partial(
    delta, max_beta=2, numerics={"weights": "float16"}, assumes=["dense_inputs"]
)
# A decode converts float16 to bfloat16. It is compiled for each number of heads, so there are two:
# Qwen3.5's 64 on 16, as one of eight ranks has them, and all of its 9B model's.
decode = functools.partial(
    delta, heads=[(8, 2), (32, 16)], padding_slot=-1, numerics={"operands": "bfloat16"}
)


def launcher(name: str, module: str) -> Callable[..., Any]:
    needs_cute_dsl()
    return refusals()(api(name, module))


# The launchers take dozens of arguments, so they are not set one to a line.
# fmt: off
@prefill(padding_slot=-1)
def delta_prefill(
    q: Tensor, k: Tensor, v: Tensor, beta: Tensor, log_decay: Tensor, state: Tensor,
    state_slots: Tensor, query_start: Tensor, has_state: Tensor, scale: float, l2norm: bool,
    out: Tensor,
) -> None:
    """It works in the pool, as for vLLM. A sequence that reads slot -1 starts from zeros."""
    launcher("chunk_gated_delta_rule", "gdn_prefill")(
        q, k, v, log_decay.exp(), beta.float(), scale, state, True, query_start, l2norm, out, state,
        state_indices=torch.where(has_state, state_slots, -1), output_state_indices=state_slots,
    )


@prefill(state_dtypes=["float32"])
def split_delta_prefill(
    q: Tensor, k: Tensor, v: Tensor, beta: Tensor, log_decay: Tensor, state: Tensor,
    state_slots: Tensor, query_start: Tensor, has_state: Tensor, scale: float, l2norm: bool,
    out: Tensor,
) -> None:
    """It takes states by sequence, as from SGLang, and splits the sequences of a small batch."""
    _, final = launcher("chunk_gated_delta_rule", "gdn_prefill")(
        q, k, v, log_decay.exp(), beta.float(), scale, first_states(state, state_slots, has_state),
        True, query_start.long(), l2norm, out,
    )
    store_states(state, state_slots, query_start, final)


def step(
    q: Tensor, k: Tensor, v: Tensor, a_log: Tensor, dt_bias: Tensor, raw_decay: Tensor,
    raw_beta: Tensor, state: Tensor, reads: Tensor, l2norm: bool, writes: Tensor | None = None,
) -> Tensor:
    """Its rows are [sequences, 1, ...]."""
    out, _ = launcher("gated_delta_rule_decode_pretranspose", "gdn_decode")(
        q, k, v, None, a_log, raw_decay, dt_bias, raw_beta, use_qk_l2norm=l2norm,
        initial_state=state, initial_state_indices=reads, output_state_indices=writes,
    )
    return out


@decode(state_dtypes=["float32"])
def delta_decode(
    q: Tensor, k: Tensor, v: Tensor, a_log: Tensor, dt_bias: Tensor, raw_decay: Tensor,
    raw_beta: Tensor, state: Tensor, state_slots: Tensor, l2norm: bool,
) -> Tensor:
    q, k, v, raw_decay, raw_beta = (x[:, None] for x in (q, k, v, raw_decay, raw_beta))
    return step(q, k, v, a_log, dt_bias, raw_decay, raw_beta, state, state_slots, l2norm)[:, 0]


# A pool in bfloat16 has a kernel of its own, which sends padding to slot 0.
bfloat16_delta_decode = decode(
    dtypes=["bfloat16"], state_dtypes=["auto"], assumes=["scratch_null_slot"]
)(functools.partial(delta_decode))


@decode(state_dtypes=["float32"], supports=lambda drafts: drafts in (2, 3, 4))
def delta_drafts(
    q: Tensor, k: Tensor, v: Tensor, a_log: Tensor, dt_bias: Tensor, raw_decay: Tensor,
    raw_beta: Tensor, state: Tensor, draft_slots: Tensor, num_accepted: Tensor,
    query_start: Tensor, l2norm: bool, out: Tensor,
) -> None:
    """All sequences of a call have one length, so there is a call for each. 1 is a decode."""
    verify, lengths = launcher("gated_delta_rule_mtp", "gdn_decode"), query_start.diff()
    accepted = draft_slots.gather(1, num_accepted[:, None].long() - 1)[:, 0]
    for length in filter(None, lengths.unique().tolist()):
        seqs = lengths == length
        rows = query_start[:-1][seqs, None] + torch.arange(length, device=q.device)
        qkv, a, b = (q[rows], k[rows], v[rows]), raw_decay[rows], raw_beta[rows]
        reads, writes = accepted[seqs], draft_slots[seqs, :length]
        if length == 1:
            out[rows] = step(*qkv, a_log, dt_bias, a, b, state, reads, l2norm, writes[:, 0])
        else:
            out[rows], _ = verify(
                *qkv, state, reads, a_log, a, dt_bias, b, ssm_state_indices=writes,
                disable_state_update=False, use_qk_l2norm=l2norm,
            )
