"""vLLM's delta rule: the chunked kernels of a prefill, and the recurrent ones of a decode."""

import functools
from typing import Any

from torch import Tensor

from oracle.runtimes.forms import first_states, one_each, packed, store_states
from oracle.runtimes.interpreters import on_a_gpu
from oracle.targets.vllm.common import FLA, HALVES, few_drafts, kernel, launcher

# Each size is compiled for each of dozens of tuned configurations, so there are few: Qwen3.5's 64
# heads on 16, as one of eight ranks has them, and all of its 9B model's. Its pool is float32.
QWEN: dict[str, Any] = {"head_sizes": [128], "heads": [(8, 2), *on_a_gpu((32, 16))]}
PREFILL: dict[str, Any] = {
    "dtypes": ["bfloat16"], "state_dtypes": ["float32"],
    "assumes": ["no_empty_sequences", "no_padding_slots"],
}  # fmt: skip
prefill = functools.partial(kernel, "delta_rule", **QWEN, **PREFILL)
decode = functools.partial(kernel, "delta_rule", **QWEN, dtypes=HALVES, padding_slot=0)

# The launchers take dozens of arguments, so they are not set one to a line.
# fmt: off
if chunk := launcher("chunk_gated_delta_rule", f"{FLA}.chunk"):

    @prefill(max_beta=2)
    def chunk_gated_delta_rule(
        q: Tensor, k: Tensor, v: Tensor, beta: Tensor, log_decay: Tensor, state: Tensor,
        state_slots: Tensor, query_start: Tensor, has_state: Tensor, scale: float, l2norm: bool,
    ) -> Tensor:
        """It takes and returns states by sequence, so the layer gathers and scatters them."""
        out, final = chunk(
            *(x[None] for x in (q, k, v, log_decay, beta)), scale=scale,
            initial_state=first_states(state, state_slots, has_state), output_final_state=True,
            cu_seqlens=query_start, use_qk_l2norm_in_kernel=l2norm,
        )
        store_states(state, state_slots, query_start, final)
        return out[0]


if prepare := launcher("fused_post_conv_prep", f"{FLA}.fused_gdn_prefill_post_conv"):

    @prefill()
    def delta_prefill(
        q: Tensor, k: Tensor, v: Tensor, a_log: Tensor, dt_bias: Tensor, raw_decay: Tensor,
        raw_beta: Tensor, state: Tensor, state_slots: Tensor, query_start: Tensor,
        has_state: Tensor, l2norm: bool,
    ) -> Tensor:
        """`fused_post_conv_prep` turns the layer's raw gates into those of the chunked rule."""
        q, k, v, log_decay, beta = prepare(
            packed(q, k, v), raw_decay, raw_beta, a_log, dt_bias, *k.shape[1:], v.shape[2], l2norm
        )
        return chunk_gated_delta_rule(
            q, k, v, beta, log_decay, state, state_slots, query_start, has_state,
            k.shape[2] ** -0.5, False,
        )


if recurrent := launcher("fused_recurrent_gated_delta_rule", f"{FLA}.fused_recurrent"):

    @decode(max_beta=2, supports=few_drafts)
    def fused_recurrent_gated_delta_rule(
        q: Tensor, k: Tensor, v: Tensor, beta: Tensor, log_decay: Tensor, state: Tensor,
        draft_slots: Tensor, num_accepted: Tensor, query_start: Tensor, scale: float, l2norm: bool,
    ) -> Tensor:
        """It stores a state for each token, so a plain decode is one with a single draft."""
        out, _ = recurrent(
            *(x[None] for x in (q, k, v, log_decay, beta)), scale=scale, initial_state=state,
            cu_seqlens=query_start, ssm_state_indices=draft_slots, num_accepted_tokens=num_accepted,
            use_qk_l2norm_in_kernel=l2norm,
        )
        return out[0]


if gating := launcher("fused_sigmoid_gating_delta_rule_update", f"{FLA}.fused_sigmoid_gating"):

    @decode(supports=few_drafts)
    def delta_drafts(
        q: Tensor, k: Tensor, v: Tensor, a_log: Tensor, dt_bias: Tensor, raw_decay: Tensor,
        raw_beta: Tensor, state: Tensor, draft_slots: Tensor, num_accepted: Tensor | None,
        query_start: Tensor, scale: float, l2norm: bool,
    ) -> Tensor:
        out, _ = gating(
            a_log, raw_decay, raw_beta, dt_bias, q[None], k[None], v[None], scale=scale,
            initial_state=state, cu_seqlens=query_start, ssm_state_indices=draft_slots,
            num_accepted_tokens=num_accepted, use_qk_l2norm_in_kernel=l2norm,
        )
        return out[0]

    @decode()
    def fused_sigmoid_gating_delta_rule_update(
        q: Tensor, k: Tensor, v: Tensor, a_log: Tensor, dt_bias: Tensor, raw_decay: Tensor,
        raw_beta: Tensor, state: Tensor, state_slots: Tensor, scale: float, l2norm: bool,
    ) -> Tensor:
        """The same without drafts, as for the decodes of a batch that also has prefills."""
        gates = a_log, dt_bias, raw_decay, raw_beta
        return delta_drafts(q, k, v, *gates, state, state_slots, None, one_each(q), scale, l2norm)


PACKED = "fused_recurrent_gated_delta_rule_packed_decode"
if packed_decode := launcher(PACKED, f"{FLA}.fused_recurrent"):

    @decode()
    def delta_decode(
        q: Tensor, k: Tensor, v: Tensor, a_log: Tensor, dt_bias: Tensor, raw_decay: Tensor,
        raw_beta: Tensor, state: Tensor, state_slots: Tensor, scale: float, l2norm: bool,
        out: Tensor,
    ) -> None:
        packed_decode(
            packed(q, k, v), raw_decay, raw_beta, a_log, dt_bias, scale, state, out[:, None],
            state_slots, l2norm,
        )
