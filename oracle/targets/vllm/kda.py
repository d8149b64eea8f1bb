"""vLLM's three copies of the delta rule with a decay for each channel (KDA)."""

import functools
from typing import Any

from torch import Tensor

from oracle.runtimes.forms import first_states, packed, store_states
from oracle.targets.vllm.common import FLA, MODELS, few_drafts, kernel, launcher
from oracle.targets.vllm.delta import PREFILL

KIMI = f"{MODELS}.kimi_k3.nvidia.ops.third_party.kda"
GLM = f"{MODELS}.glm5next.nvidia.ops.third_party.kda.kernels"
FLOOR = -5.0  # of GLM's log decays
SIZES: dict[str, Any] = {"head_sizes": [128], "heads": [(12, 12)]}  # 96 heads over eight ranks
prefill = functools.partial(kernel, "delta_rule", **SIZES, **PREFILL)
decode = functools.partial(kernel, "delta_rule", **SIZES, dtypes=["bfloat16"], padding_slot=0)


def gates(raw_decay: Tensor, dt_bias: Tensor) -> tuple[Tensor, Tensor]:
    """As the layers have them: a projection's own output, and one flat parameter."""
    return raw_decay[None].contiguous(), dt_bias.flatten()


def normalises(l2norm: bool) -> bool:
    return l2norm


# The launchers take dozens of arguments, so they are not set one to a line.
# fmt: off
if chunk := launcher("chunk_kda", f"{FLA}.kda"):

    @prefill()
    def chunk_kda(
        q: Tensor, k: Tensor, v: Tensor, beta: Tensor, channel_log_decay: Tensor, state: Tensor,
        state_slots: Tensor, query_start: Tensor, has_state: Tensor, scale: float, l2norm: bool,
    ) -> Tensor:
        """Bailing's. It writes its output over v, and takes q and k as the norm leaves them."""
        inputs = q.contiguous(), k.contiguous(), v.clone(), channel_log_decay, beta
        out, final = chunk(
            *(x[None] for x in inputs), scale,
            first_states(state, state_slots, has_state), True, l2norm, query_start,
        )
        store_states(state, state_slots, query_start, final)
        return out[0]


if recurrent := launcher("fused_recurrent_kda_fwd", f"{FLA}.kda"):

    @decode(supports=few_drafts)
    def recurrent_kda(
        q: Tensor, k: Tensor, v: Tensor, beta: Tensor, channel_log_decay: Tensor, state: Tensor,
        draft_slots: Tensor, num_accepted: Tensor, query_start: Tensor, scale: float, l2norm: bool,
    ) -> Tensor:
        """Bailing's, with drafts. `fused_recurrent_kda` is the same call without them."""
        out, _ = recurrent(
            *(x[None].contiguous() for x in (q, k, v, channel_log_decay, beta)), scale, state, True,
            query_start, draft_slots, num_accepted, l2norm,
        )
        return out[0]


if kimi_chunk := launcher("chunk_kda_with_fused_gate", f"{KIMI}.chunk"):

    @prefill(supports=normalises)
    def kimi_prefill(
        q: Tensor, k: Tensor, v: Tensor, a_log: Tensor, channel_dt_bias: Tensor,
        channel_raw_decay: Tensor, raw_beta: Tensor, state: Tensor, state_slots: Tensor,
        query_start: Tensor, has_state: Tensor, l2norm: bool, min_log_decay: float | None,
        out: Tensor,
    ) -> None:
        decays, bias = gates(channel_raw_decay, channel_dt_bias)
        _, final = kimi_chunk(
            q[None], k[None], v[None], decays, raw_beta[None], a_log, bias, None,
            first_states(state, state_slots, has_state), True, min_log_decay, l2norm, query_start,
            out[None],
        )
        store_states(state, state_slots, query_start, final)


if kimi_recurrent := launcher("fused_recurrent_kda", f"{KIMI}.fused_recurrent"):

    @decode(supports=lambda l2norm, drafts: l2norm and few_drafts(drafts))
    def kimi_drafts(
        q: Tensor, k: Tensor, v: Tensor, a_log: Tensor, channel_dt_bias: Tensor,
        channel_raw_decay: Tensor, raw_beta: Tensor, state: Tensor, draft_slots: Tensor,
        num_accepted: Tensor, query_start: Tensor, l2norm: bool, min_log_decay: float | None,
        out: Tensor,
    ) -> None:
        decays, bias = gates(channel_raw_decay, channel_dt_bias)
        kimi_recurrent(
            *packed(q, k, v).view(1, len(q), 3, *q.shape[1:]).unbind(2), decays, raw_beta[None],
            a_log, bias, min_log_decay, state, query_start, draft_slots, num_accepted, out[None],
        )


if kimi_packed := launcher("fused_recurrent_kda_packed_decode", f"{KIMI}.fused_recurrent"):

    @decode(supports=normalises)
    def kimi_decode(
        q: Tensor, k: Tensor, v: Tensor, a_log: Tensor, channel_dt_bias: Tensor,
        channel_raw_decay: Tensor, raw_beta: Tensor, state: Tensor, state_slots: Tensor,
        scale: float, l2norm: bool, min_log_decay: float | None, out: Tensor,
    ) -> None:
        decays, bias = gates(channel_raw_decay, channel_dt_bias)
        kimi_packed(
            packed(q, k, v), decays, raw_beta[None], a_log, bias, min_log_decay, state, state_slots,
            scale, out[None],
        )


if glm_chunk := launcher("chunk_kda_with_fused_gate", GLM):

    @prefill(min_log_decay=FLOOR, supports=normalises)
    def glm_prefill(
        q: Tensor, k: Tensor, v: Tensor, a_log: Tensor, channel_dt_bias: Tensor,
        channel_raw_decay: Tensor, raw_beta: Tensor, state: Tensor, state_slots: Tensor,
        query_start: Tensor, has_state: Tensor, l2norm: bool,
    ) -> Tensor:
        decays, bias = gates(channel_raw_decay, channel_dt_bias)
        out, final = glm_chunk(
            q[None], k[None], v[None].clone(), decays, raw_beta[None].float().sigmoid(), a_log,
            bias, None, first_states(state, state_slots, has_state), True, l2norm, query_start,
            True, FLOOR,
        )
        store_states(state, state_slots, query_start, final)
        return out[0]


if glm_recurrent := launcher("fused_recurrent_kda", GLM):

    @decode(min_log_decay=FLOOR, supports=few_drafts)
    def glm_drafts(
        q: Tensor, k: Tensor, v: Tensor, a_log: Tensor, channel_dt_bias: Tensor,
        channel_raw_decay: Tensor, raw_beta: Tensor, state: Tensor, draft_slots: Tensor,
        num_accepted: Tensor, query_start: Tensor, scale: float, l2norm: bool, out: Tensor,
    ) -> None:
        decays, bias = gates(channel_raw_decay, channel_dt_bias)
        glm_recurrent(
            *packed(q, k, v).view(1, len(q), 3, *q.shape[1:]).unbind(2), decays, raw_beta[None],
            scale, state, True, l2norm, query_start, draft_slots, num_accepted, out[None], True,
            a_log, bias, True, FLOOR,
        )
