"""vLLM's delta rule: the chunked kernels of a prefill, and the recurrent ones of a decode."""

import torch
from torch import Tensor

from oracle.declare import kernel
from oracle.targets.vllm.common import HALVES, launcher

FLA = "vllm.third_party.flash_linear_attention.ops"

if chunk := launcher("chunk_gated_delta_rule", f"{FLA}.chunk"):

    @kernel("delta_rule", dtypes=HALVES, max_beta=2, assumes=["no_empty_sequences"])
    def chunk_gated_delta_rule(
        q: Tensor, k: Tensor, v: Tensor, beta: Tensor, log_decay: Tensor,
        state: Tensor, state_slots: Tensor, query_start: Tensor, has_state: Tensor,
        scale: float, l2norm: bool,
    ) -> Tensor:  # fmt: skip
        """It takes and returns states by sequence, so the layer gathers and scatters them."""
        slots = state_slots.long()
        initial = torch.where(has_state[:, None, None, None], state[slots], 0)
        out, final = chunk(
            *(x[None] for x in (q, k, v, log_decay, beta)),
            scale=scale,
            initial_state=initial,
            output_final_state=True,
            cu_seqlens=query_start,
            use_qk_l2norm_in_kernel=l2norm,
        )
        state[slots] = final.to(state.dtype)
        return out[0]


if recurrent := launcher("fused_recurrent_gated_delta_rule", f"{FLA}.fused_recurrent"):

    @kernel("delta_rule", padding_slot=0, max_beta=2)
    def fused_recurrent_gated_delta_rule(
        q: Tensor, k: Tensor, v: Tensor, beta: Tensor, log_decay: Tensor,
        state: Tensor, draft_slots: Tensor, num_accepted: Tensor, query_start: Tensor,
        scale: float, l2norm: bool,
    ) -> Tensor:  # fmt: skip
        """It stores a state for each token, so a plain decode is one with a single draft."""
        out, _ = recurrent(
            *(x[None] for x in (q, k, v, log_decay, beta)),
            scale=scale,
            initial_state=state,
            cu_seqlens=query_start,
            ssm_state_indices=draft_slots,
            num_accepted_tokens=num_accepted,
            use_qk_l2norm_in_kernel=l2norm,
        )
        return out[0]


if gating := launcher("fused_sigmoid_gating_delta_rule_update", f"{FLA}.fused_sigmoid_gating"):

    @kernel("delta_rule", padding_slot=0)
    def fused_sigmoid_gating_delta_rule_update(
        q: Tensor, k: Tensor, v: Tensor,
        a_log: Tensor, dt_bias: Tensor, raw_decay: Tensor, raw_beta: Tensor,
        state: Tensor, state_slots: Tensor, scale: float, l2norm: bool,
    ) -> Tensor:  # fmt: skip
        """A decode on the layer's raw gates."""
        out, _ = gating(
            *(a_log, raw_decay, raw_beta, dt_bias, q[None], k[None], v[None]),
            scale=scale,
            initial_state=state,
            cu_seqlens=torch.arange(len(q) + 1, dtype=torch.int32, device=q.device),
            ssm_state_indices=state_slots,
            use_qk_l2norm_in_kernel=l2norm,
        )
        return out[0]
