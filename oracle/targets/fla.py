"""The chunked delta rule of flash-linear-attention, whose package is fla-core.

docs/engines/fla.md gives the reason for each declaration.
"""

import torch
from torch import Tensor

from oracle.declare import kernel
from oracle.runtimes import releases

release = releases.load("fla")
VERSION = release.version
_chunk = release.entry("chunk_gated_delta_rule", "fla.ops.gated_delta_rule.chunk")


@kernel("delta_rule", max_beta=2)
def chunk_gated_delta_rule(
    q: Tensor, k: Tensor, v: Tensor, beta: Tensor, log_decay: Tensor,
    state: Tensor, state_slots: Tensor, query_start: Tensor, has_state: Tensor,
    scale: float, l2norm: bool,
) -> Tensor:  # fmt: skip
    """It has no pool, so this gathers the sequences' states and scatters the new ones."""
    slots, live = state_slots.long(), query_start.diff() > 0
    out, final = _chunk(
        *(x[None] for x in (q, k, v, log_decay, beta)),
        scale=scale,
        initial_state=torch.where(has_state[:, None, None, None], state[slots].float(), 0),
        output_final_state=True,
        use_qk_l2norm_in_kernel=l2norm,
        state_v_first=True,
        cu_seqlens=query_start.long(),
    )
    state[slots[live]] = final[live].to(state.dtype)
    return out[0]
