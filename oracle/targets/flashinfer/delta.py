"""FlashInfer's gated delta rule, which is written in the CuTe DSL."""

import functools
import importlib.util
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from oracle.declare import Unsupported, kernel
from oracle.runtimes.forms import first_states, store_states
from oracle.targets.flashinfer.common import GPU, api, refusals

# A decode is compiled for each number of heads, so there are two: Qwen3.5's 64 on 16, as one of
# eight ranks has them, and all of its 9B model's. A prefill checks that its inputs are contiguous.
QWEN: dict[str, Any] = GPU | {"head_sizes": [128], "dtypes": ["bfloat16", "float16"]}
prefill = functools.partial(kernel, "delta_rule", **QWEN, max_beta=2, assumes=["dense_inputs"])
decode = functools.partial(kernel, "delta_rule", **QWEN, heads=[(8, 2), (32, 16)], padding_slot=-1)


def launcher(name: str, module: str) -> Callable[..., Any]:
    if not importlib.util.find_spec("cutlass"):
        raise Unsupported("it needs the package nvidia-cutlass-dsl")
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
    raw_beta: Tensor, state: Tensor, state_slots: Tensor, l2norm: bool,
) -> Tensor:
    q, k, v, raw_decay, raw_beta = (x[:, None] for x in (q, k, v, raw_decay, raw_beta))
    out, _ = launcher("gated_delta_rule_decode_pretranspose", "gdn_decode")(
        q, k, v, None, a_log, raw_decay, dt_bias, raw_beta, use_qk_l2norm=l2norm,
        initial_state=state, initial_state_indices=state_slots,
    )
    return out[:, 0]


# A pool in bfloat16 has a kernel of its own, which sends padding to slot 0.
delta_decode = decode(state_dtypes=["float32"])(functools.partial(step))
bfloat16_delta_decode = decode(state_dtypes=["bfloat16"], assumes=["scratch_null_slot"])(
    functools.partial(step)
)


@decode(state_dtypes=["float32"], supports=lambda drafts: drafts in (2, 3, 4))
def delta_drafts(
    q: Tensor, k: Tensor, v: Tensor, a_log: Tensor, dt_bias: Tensor, raw_decay: Tensor,
    raw_beta: Tensor, state: Tensor, draft_slots: Tensor, num_accepted: Tensor,
    query_start: Tensor, l2norm: bool, out: Tensor,
) -> None:
    """All sequences of a call have one length, so there is a call for each."""
    verify, lengths = launcher("gated_delta_rule_mtp", "gdn_decode"), query_start.diff()
    first = draft_slots.gather(1, num_accepted[:, None].long() - 1)[:, 0]
    for length in filter(None, lengths.unique().tolist()):
        seqs = lengths == length
        rows = query_start[:-1][seqs, None] + torch.arange(length, device=q.device)
        slots = draft_slots[seqs, :length]
        store = {"ssm_state_indices": slots} if length > 1 else {"output_state_indices": slots[:, 0]}
        out[rows], _ = verify(
            q[rows], k[rows], v[rows], state, first[seqs], a_log, raw_decay[rows], dt_bias,
            raw_beta[rows], disable_state_update=False, use_qk_l2norm=l2norm, **store,
        )
