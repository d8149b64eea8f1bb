"""SGLang's causal convolutions and Mamba-2 kernels, called as its layers call them."""

from typing import Any

import torch
from torch import Tensor

from oracle.targets.sglang.common import OPS, kernel, release

MAMBA = f"{OPS}.mamba"
conv_fn = release.entry("_causal_conv1d_fn_triton", f"{MAMBA}.causal_conv1d_triton")
conv_update = release.entry("causal_conv1d_update", f"{MAMBA}.causal_conv1d_triton")
lfm_fn = release.entry("fused_lfm_short_conv_prefill", f"{MAMBA}.lfm_short_conv")
lfm_update = release.entry("fused_lfm_short_conv_decode", f"{MAMBA}.lfm_short_conv")
chunk_scan = release.entry("mamba_chunk_scan_combined", f"{MAMBA}.triton_ops.ssd_combined")
state_update = release.entry("selective_state_update", f"{MAMBA}.triton_ops.mamba_ssm")
metadata = release.entry("Mamba2Metadata", "sglang.srt.layers.attention.mamba.mamba2_metadata")

CONV: dict[str, Any] = {"padding_slot": -1, "sizes": {"width": [3, 4], "channels": [1000, 2048]}}
LFM = CONV | {"dtypes": ["bfloat16"], "sizes": {"width": [3], "channels": [2048]}}
SSM: dict[str, Any] = {"heads": [(16, 1), (16, 2)], "head_sizes": [64], "state_sizes": [128]}
CHUNK = 128  # Nemotron-H's


# The launchers take dozens of arguments, so they are not set one to a line.
# fmt: off
@kernel("causal_conv", **CONV)
def conv_prefill(
    x: Tensor, weight: Tensor, bias: Tensor | None, silu: bool, state: Tensor,
    state_slots: Tensor, query_start: Tensor, has_state: Tensor,
) -> Tensor:
    """It takes channels before tokens."""
    return conv_fn(
        x.T, weight, bias, state, query_start, query_start.diff().tolist(), state_slots, has_state,
        "silu" if silu else None,
    ).T


@kernel("causal_conv", **CONV)
def conv_decode(
    x: Tensor, weight: Tensor, bias: Tensor | None, silu: bool, state: Tensor, state_slots: Tensor
) -> Tensor:
    return conv_update(x, state, weight, bias, silu, conv_state_indices=state_slots)


@kernel("causal_conv", **LFM)
def lfm_conv_prefill(
    x: Tensor, weight: Tensor, state: Tensor, state_slots: Tensor, query_start: Tensor,
    has_state: Tensor,
) -> Tensor:
    """LFM2's convolution, with both of its gates at 1. Its backend has int64 slots."""
    ones, longest = torch.ones_like(x), int(query_start.diff().max())
    return lfm_fn(ones, ones, x, weight, state, query_start, state_slots.long(), has_state, longest)


@kernel("causal_conv", **LFM)
def lfm_conv_decode(x: Tensor, weight: Tensor, state: Tensor, state_slots: Tensor) -> Tensor:
    ones = torch.ones_like(x)
    return lfm_update(ones, ones, x, weight, state, state_slots.long())


@kernel("ssm", **SSM, dtypes=["bfloat16"], assumes=["no_empty_sequences", "no_padding_slots"])
def ssm_prefill(
    x: Tensor, dt: Tensor, a: Tensor, b: Tensor, c: Tensor, dt_bias: Tensor | None,
    skip: Tensor | None, state: Tensor, state_slots: Tensor, query_start: Tensor,
    has_state: Tensor, out: Tensor,
) -> None:
    """The chunked scan. The layer gathers its first states, and scatters the last."""
    initial, chunks, offsets = None, None, None
    if has_state.any():
        initial = torch.where(has_state[:, None, None, None], state[state_slots], 0)
        tables = metadata._query_start_loc_to_chunk_indices_offsets  # type: ignore[attr-defined]
        chunks, offsets = (t.to(x.device) for t in tables(query_start.cpu(), CHUNK, len(x)))
    sequence = torch.repeat_interleave(query_start.diff())
    state[state_slots] = chunk_scan(
        x[None], dt[None], a, b[None], c[None], CHUNK, skip, None, dt_bias, initial, sequence[None],
        chunks, offsets, query_start, dt_softplus=True, out=out[None], return_varlen_states=True,
        state_dtype=state.dtype,
    ).to(state.dtype)


@kernel("ssm", **SSM, padding_slot=-1)
def ssm_decode(
    x: Tensor, dt: Tensor, a: Tensor, b: Tensor, c: Tensor, dt_bias: Tensor | None,
    skip: Tensor | None, state: Tensor, state_slots: Tensor, out: Tensor,
) -> None:
    """`selective_state_update` takes a value for each lane, and always a skip and a bias."""
    skip, dt_bias = (
        (torch.zeros_like(a) if each is None else each)[:, None].expand(x.shape[1:])
        for each in (skip, dt_bias)
    )
    state_update(
        state, x, dt[..., None].expand(x.shape), a[:, None, None].expand(state.shape[1:]), b, c,
        skip, None, dt_bias, True, state_slots, out=out,
    )
