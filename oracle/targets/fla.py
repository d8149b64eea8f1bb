"""The forward kernels of flash-linear-attention, whose package is fla-core.

It has no pool, so the adapters gather the sequences' states and scatter the new ones.
docs/engines/fla.md gives the reason for each declaration.
"""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from oracle.declare import kernel
from oracle.runtimes import releases
from oracle.runtimes.forms import first_states, one_each, store_states
from oracle.runtimes.interpreters import on_a_gpu

release = releases.load("fla")
VERSION = release.version
GDN, CONV, NORM = "fla.ops.gated_delta_rule", "fla.modules.causal_conv1d.ops", "fla.modules.norm"
CHUNK_GDN = release.entry("chunk_gated_delta_rule", f"{GDN}.chunk")
RECURRENT_GDN = release.entry("fused_recurrent_gated_delta_rule", f"{GDN}.fused_recurrent")
CHUNK_KDA = release.entry("chunk_kda", "fla.ops.kda.chunk")
RECURRENT_KDA = release.entry("fused_recurrent_kda", "fla.ops.kda.fused_recurrent")
conv, conv_update = (release.entry(x, CONV) for x in ("causal_conv1d", "causal_conv1d_update"))
rms_norm_gated = release.entry("rms_norm_gated", f"{NORM}.fused_norm_gate")
rmsnorm_fn = release.entry("rmsnorm_fn", f"{NORM}.layernorm_gated")
Rule = Callable[..., tuple[Tensor, Tensor]]
Launch = Callable[[], Tensor]


# The launchers take dozens of arguments, so they are not set one to a line.
# fmt: off
def run(
    rule: Rule, q: Tensor, k: Tensor, v: Tensor, beta: Tensor, decay: Tensor, state: Tensor,
    state_slots: Tensor, query_start: Tensor, has_state: Tensor, l2norm: bool, **options: object,
) -> Launch:
    """fla remembers the chunks of a `cu_seqlens` that it has seen, as in all layers of a step."""
    cu_seqlens = query_start.long()

    def launch() -> Tensor:
        out, final = rule(
            q[None], k[None], v[None], g=decay[None], beta=beta[None], state_v_first=True,
            initial_state=first_states(state, state_slots, has_state).float(),
            output_final_state=True, use_qk_l2norm_in_kernel=l2norm, cu_seqlens=cu_seqlens,
            **options,
        )
        store_states(state, state_slots, query_start, final)
        return out[0]

    return launch


def by_head(
    rule: Rule, q: Tensor, k: Tensor, v: Tensor, beta: Tensor, log_decay: Tensor, state: Tensor,
    state_slots: Tensor, query_start: Tensor, has_state: Tensor, scale: float, l2norm: bool,
) -> Launch:
    batch = state, state_slots, query_start, has_state
    return run(rule, q, k, v, beta, log_decay, *batch, l2norm, scale=scale)


def by_channel(
    rule: Rule, q: Tensor, k: Tensor, v: Tensor, beta: Tensor, channel_log_decay: Tensor,
    state: Tensor, state_slots: Tensor, query_start: Tensor, has_state: Tensor, scale: float,
    l2norm: bool,
) -> Launch:
    batch = state, state_slots, query_start, has_state
    return run(rule, q, k, v, beta, channel_log_decay, *batch, l2norm, scale=scale)


def raw(
    rule: Rule, q: Tensor, k: Tensor, v: Tensor, a_log: Tensor, dt_bias: Tensor, raw_decay: Tensor,
    raw_beta: Tensor, state: Tensor, state_slots: Tensor, query_start: Tensor, has_state: Tensor,
    l2norm: bool, max_beta: float,
) -> Launch:
    return run(
        rule, q, k, v, raw_beta, raw_decay, state, state_slots, query_start, has_state, l2norm,
        A_log=a_log, dt_bias=dt_bias, use_gate_in_kernel=True, use_beta_sigmoid_in_kernel=True,
        allow_neg_eigval=max_beta == 2,
    )


def raw_by_channel(
    rule: Rule, q: Tensor, k: Tensor, v: Tensor, a_log: Tensor, channel_dt_bias: Tensor,
    channel_raw_decay: Tensor, raw_beta: Tensor, state: Tensor, state_slots: Tensor,
    query_start: Tensor, has_state: Tensor, l2norm: bool, min_log_decay: float | None,
) -> Launch:
    floor = {"safe_gate": min_log_decay is not None} if rule is CHUNK_KDA else {}
    return run(
        rule, q, k, v, raw_beta, channel_raw_decay, state, state_slots, query_start, has_state,
        l2norm, A_log=a_log, dt_bias=channel_dt_bias.flatten(), use_gate_in_kernel=True,
        use_beta_sigmoid_in_kernel=True, lower_bound=min_log_decay, **floor,
    )


HEADS = [(4, 2), *on_a_gpu((32, 16))]  # the second is Qwen3.5-9B's
delta = functools.partial(
    kernel, "delta_rule", head_sizes=[128], heads=HEADS, state_dtypes=["float32"]
)
chunk_gated_delta_rule = delta(max_beta=2)(functools.partial(by_head, CHUNK_GDN))
fused_recurrent_gated_delta_rule = delta(max_beta=2)(functools.partial(by_head, RECURRENT_GDN))
chunk_raw_gates = delta()(functools.partial(raw, CHUNK_GDN))
recurrent_raw_gates = delta()(functools.partial(raw, RECURRENT_GDN))
chunk_kda = delta(assumes=["no_padding_slots"])(functools.partial(by_channel, CHUNK_KDA))
fused_recurrent_kda = delta()(functools.partial(by_channel, RECURRENT_KDA))
chunk_kda_raw_gates = delta(assumes=["no_padding_slots"])(
    functools.partial(raw_by_channel, CHUNK_KDA)
)
recurrent_kda_raw_gates = delta()(functools.partial(raw_by_channel, RECURRENT_KDA))


def widened(states: Tensor) -> Tensor:
    """fla keeps W inputs, of which the oldest is never used."""
    return torch.nn.functional.pad(states, (1, 0)).contiguous()


@kernel("causal_conv", sizes={"width": [2, 4], "channels": [328, 1024]}, assumes=["unsigned_zeros"])
def conv_prefill(
    x: Tensor, weight: Tensor, bias: Tensor | None, silu: bool, state: Tensor, state_slots: Tensor,
    query_start: Tensor, has_state: Tensor,
) -> Tensor:
    out, final = conv(
        x[None], weight, bias, None, widened(first_states(state, state_slots, has_state)), True,
        "silu" if silu else None, cu_seqlens=query_start.long(),
    )
    store_states(state, state_slots, query_start, final[..., 1:])
    return out[0]


@kernel("causal_conv", sizes={"width": [2, 4], "channels": [328, 1024]})
def conv_decode(
    x: Tensor, weight: Tensor, bias: Tensor | None, silu: bool, state: Tensor, state_slots: Tensor
) -> Tensor:
    out, final = conv_update(
        x, widened(state[state_slots]), None, weight, bias, "silu" if silu else None
    )
    store_states(state, state_slots, one_each(x), final[..., 1:])
    return out


@kernel("rms_norm", head_sizes=[128, 192, 256, 512], supports=lambda gate: gate)
def head_norm(x: Tensor, weight: Tensor, eps: float, gate: Tensor, activation: str) -> Tensor:
    return rms_norm_gated(x, gate, weight, None, activation, eps=eps)


@kernel("rms_norm", head_sizes=[128, 4096])
def gated_norm(
    x: Tensor, weight: Tensor, eps: float, gate: Tensor | None, gate_first: bool,
    group_size: int | None,
) -> Tensor:
    return rmsnorm_fn(x, weight, None, gate, eps, group_size, not gate_first)
