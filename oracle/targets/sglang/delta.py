"""SGLang's delta rule, called as `TritonGDNKernel` and `TritonKDAKernel` call it."""

import functools
from typing import Any

import torch
from torch import Tensor

from oracle.runtimes.interpreters import on_a_gpu
from oracle.targets.sglang.common import OPS, kernel, release

FLA = f"{OPS}.attention.fla"
chunk = release.entry("chunk_gated_delta_rule", f"{FLA}.chunk")
chunk_by_channel = release.entry("chunk_kda", f"{FLA}.kda")
recurrent = release.entry("fused_recurrent_gated_delta_rule_update", f"{FLA}.fused_recurrent")
packed = release.entry("fused_recurrent_gated_delta_rule_packed_decode", f"{FLA}.fused_recurrent")
packed_by_channel = release.entry("fused_recurrent_kda_packed_decode", f"{FLA}.fused_recurrent")
gating = release.entry(
    "fused_sigmoid_gating_delta_rule_update",
    f"{OPS}.attention.linear.fused_sigmoid_gating_recurrent",
)

# Qwen3.5 and Kimi Linear on one GPU or one of several. The kernels are compiled for each size.
QWEN = [(8, 4), *on_a_gpu((32, 16))]
GDN: dict[str, Any] = {"heads": [*QWEN, (6, 2)], "head_sizes": [128], "padding_slot": -1}
PREFILL = GDN | {"dtypes": ["bfloat16"], "heads": QWEN, "assumes": ["no_empty_sequences"]}
KDA = PREFILL | {"heads": [(4, 4)], "supports": lambda l2norm: l2norm}
FLOOR = -5.0  # of the log decay, in Kimi K3


# The launchers take dozens of arguments, so they are not set one to a line.
# fmt: off
@kernel("delta_rule", **PREFILL)
def delta_prefill(
    q: Tensor, k: Tensor, v: Tensor, beta: Tensor, log_decay: Tensor, state: Tensor,
    state_slots: Tensor, query_start: Tensor, l2norm: bool,
) -> Tensor:
    inputs = (x[None] for x in (q, k, v, log_decay, beta))
    return chunk(*inputs, None, state, state_slots, query_start, False, l2norm)[0][0]


def prefill_by_channel(
    min_log_decay: float | None,
    q: Tensor, k: Tensor, v: Tensor, a_log: Tensor, channel_dt_bias: Tensor,
    channel_raw_decay: Tensor, raw_beta: Tensor, state: Tensor, state_slots: Tensor,
    query_start: Tensor, l2norm: bool,
) -> Tensor:
    """`chunk_kda` writes its result over v."""
    inputs = (x[None] for x in (q, k, v.clone(), channel_raw_decay, raw_beta))
    return chunk_by_channel(
        *inputs, None, state, state_slots, l2norm, query_start, a_log, channel_dt_bias.flatten(),
        min_log_decay, beta_is_raw=True,
    )[0]


# A known defect needs a gate without a floor. With a kernel for each, it excuses only that one.
kda_prefill = kernel("delta_rule", **KDA)(functools.partial(prefill_by_channel, None))
floored_kda_prefill = kernel("delta_rule", **KDA, min_log_decay=FLOOR)(
    functools.partial(prefill_by_channel, FLOOR)
)


@kernel("delta_rule", **GDN, assumes=["finite_unused_slots"])
def delta_recurrent(
    q: Tensor, k: Tensor, v: Tensor, beta: Tensor, log_decay: Tensor, state: Tensor,
    state_slots: Tensor, query_start: Tensor, l2norm: bool,
) -> Tensor:
    inputs = (x[None] for x in (q, k, v, log_decay, beta))
    return recurrent(*inputs, None, state, state_slots, query_start, l2norm)[0]


@kernel("delta_rule", **GDN, assumes=["packed_heads", "finite_unused_slots"])
def delta_gating(
    q: Tensor, k: Tensor, v: Tensor, a_log: Tensor, dt_bias: Tensor, raw_decay: Tensor,
    raw_beta: Tensor, state: Tensor, state_slots: Tensor, query_start: Tensor, l2norm: bool,
) -> Tensor:
    """The recurrence on the layer's raw gates, for decodes and for drafts."""
    return gating(
        a_log, raw_decay, dt_bias, 1.0, 20.0, q[None], k[None], v[None], raw_beta, state,
        state_slots, None, l2norm, query_start,
    )[0]


@kernel("delta_rule", **GDN)
def delta_decode(
    q: Tensor, k: Tensor, v: Tensor, a_log: Tensor, dt_bias: Tensor, raw_decay: Tensor,
    raw_beta: Tensor, state: Tensor, state_slots: Tensor, scale: float, l2norm: bool, out: Tensor,
) -> None:
    """The usual decode, which takes q, k and v as the convolution leaves them: in one row."""
    gates = (raw_decay, raw_beta, a_log, dt_bias)
    packed(one_row(q, k, v), *gates, scale, state, out[:, None], state_slots, l2norm)


@kernel("delta_rule", **GDN | {"heads": [(4, 4)]})
def kda_decode(
    q: Tensor, k: Tensor, v: Tensor, a_log: Tensor, channel_dt_bias: Tensor,
    channel_raw_decay: Tensor, raw_beta: Tensor, state: Tensor, state_slots: Tensor, scale: float,
    l2norm: bool, min_log_decay: float | None, out: Tensor,
) -> None:
    """On a GPU, the launcher gives large batches to a CUDA kernel."""
    gates = (channel_raw_decay.flatten(1), raw_beta, a_log, channel_dt_bias.flatten())
    packed_by_channel(
        one_row(q, k, v), *gates, scale, state, out[:, None], state_slots, l2norm, min_log_decay
    )


def one_row(*tensors: Tensor) -> Tensor:
    return torch.cat([x.flatten(1) for x in tensors], 1)
