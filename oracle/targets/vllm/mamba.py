"""vLLM's causal convolution and Mamba-2 kernels, called as `MambaMixer2` calls them."""

import itertools
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
import triton
from torch import Tensor

from oracle.runtimes.forms import first_states
from oracle.targets.vllm.common import DTYPES, LAYERS, MODELS, kernel, launcher, release

OPS = f"{LAYERS}.mamba.ops"
HELPERS = f"{OPS}.triton_helpers"
REMEMBERS = release.mentions("_autotuned_configs", HELPERS)
NULL_BLOCK: dict[str, Any] = {"dtypes": DTYPES, "padding_slot": 0}
KDA_CONV = {"width": [4], "channels": [512, 1536]}  # of q, k or v in 4 heads and in 12
# Nemotron-H's sizes, whole and on one of eight ranks. The scan has dozens of tuned configurations.
SSM: dict[str, Any] = {"head_sizes": [64], "state_sizes": [128], "heads": [(16, 1), (128, 8)]}
CONV: dict[str, Any] = {"sizes": {"width": [3, 4], "channels": [328, 1280, 8192, 10240]}}
if triton.knobs.runtime.interpret:
    SSM, CONV = {}, {}
CHUNK = 128  # Nemotron-H's
CONV_CHUNK = 8  # tokens


def is_affordable(num_seqs: int, q_heads: int, head_size: int, state_size: int) -> bool:
    """The scan has a program for every 64 elements of a state, and the interpreter is slow."""
    return (
        not triton.knobs.runtime.interpret or num_seqs * q_heads * head_size * state_size <= 2**18
    )


# fmt: off
if conv_fn := launcher("causal_conv1d_fn", f"{OPS}.causal_conv1d", since="supports widths"):

    @kernel("causal_conv", **NULL_BLOCK, **CONV)
    def conv_prefill(
        x: Tensor, weight: Tensor, bias: Tensor | None, silu: bool, state: Tensor,
        state_slots: Tensor, query_start: Tensor, has_state: Tensor,
    ) -> Callable[[], Tensor]:
        """`causal_conv1d_fn`, which takes channels before tokens."""
        rest = weight, bias, state, query_start, state_slots, has_state, "silu" if silu else None
        metadata = conv_programs(query_start)
        return lambda: conv_fn(x.T, *rest, metadata=metadata).T


def conv_programs(query_start: Tensor) -> SimpleNamespace:
    """The sequence and the chunk of each program, which the engine lists once for all layers."""
    counts = -(-query_start.diff() // CONV_CHUNK)
    seqs = torch.repeat_interleave(counts).int()
    chunks = (torch.arange(len(seqs), device=seqs.device) - (counts.cumsum(0) - counts)[seqs]).int()
    lists = {"batch_ptr": seqs, "token_chunk_offset_ptr": chunks}
    sizes = {"tot": len(seqs), "mlist": seqs, "mlist_len": len(seqs), "offsetlist": chunks}
    return SimpleNamespace(nums_dict={CONV_CHUNK: lists | sizes}, **lists)


if conv_update := launcher("causal_conv1d_update", f"{OPS}.causal_conv1d", since="supports widths"):

    @kernel("causal_conv", **NULL_BLOCK, **CONV)
    def conv_decode(
        x: Tensor, weight: Tensor, bias: Tensor | None, silu: bool, state: Tensor,
        state_slots: Tensor, out: Tensor,
    ) -> None:
        conv_update(x, state, weight, bias, silu, state_slots, out=out)

    @kernel("causal_conv", **NULL_BLOCK, **CONV)
    def conv_drafts(
        x: Tensor, weight: Tensor, bias: Tensor | None, silu: bool, state: Tensor,
        state_slots: Tensor, query_start: Tensor, num_accepted: Tensor, out: Tensor,
    ) -> None:
        drafts = state.shape[2] - weight.shape[1] + 2
        conv_update(
            x, state, weight, bias, silu, state_slots, num_accepted, query_start, drafts, out=out
        )


if chunk_scan := launcher(
    "mamba_chunk_scan_combined_varlen", f"{OPS}.ssd_combined", since="final_states_out"
):

    @kernel(
        "ssm", dtypes=["bfloat16"], assumes=["no_empty_sequences"], supports=is_affordable, **SSM
    )
    def ssm_prefill(
        x: Tensor, dt: Tensor, a: Tensor, b: Tensor, c: Tensor, dt_bias: Tensor | None,
        skip: Tensor | None, gate: Tensor | None, state: Tensor, state_slots: Tensor,
        query_start: Tensor, has_state: Tensor, out: Tensor,
    ) -> Callable[[], None]:
        """The chunked scan. The layer gathers its first states, and it stores the last itself."""
        forget_configurations()
        tables, resumed = chunk_tables(query_start), bool(has_state.any())

        def launch() -> None:
            initial = first_states(state, state_slots, has_state) if resumed else None
            chunk_scan(
                x, dt, a, b, c, CHUNK, query_start, *tables, out, D=skip, z=gate, dt_bias=dt_bias,
                initial_states=initial, dt_softplus=True, state_dtype=state.dtype,
                final_states_out=state, final_state_indices=state_slots,
            )

        return launch


def forget_configurations() -> None:
    """vLLM keeps each tuner's first choice and goes round the tuner, so no other gets a turn."""
    if REMEMBERS:
        release.function("_autotuned_configs", HELPERS).clear()


def chunk_tables(query_start: Tensor) -> list[Tensor]:
    """Where each chunk starts, each sequence's last chunk, and each chunk's sequence."""
    starts = query_start.tolist()
    chunks = [range(first, end, CHUNK) for first, end in itertools.pairwise(starts)]
    tables = (
        [*itertools.chain(*chunks), starts[-1]],
        [count - 1 for count in itertools.accumulate(map(len, chunks))],
        [seq for seq, each in enumerate(chunks) for _ in each],
    )
    return [query_start.new_tensor(table) for table in tables]


if state_update := launcher("selective_state_update", f"{OPS}.mamba_ssm", since="null_block_id"):

    def update(
        x: Tensor, dt: Tensor, a: Tensor, b: Tensor, c: Tensor, dt_bias: Tensor | None,
        skip: Tensor | None, gate: Tensor | None, state: Tensor, draft_slots: Tensor,
        num_accepted: Tensor | None, query_start: Tensor | None, out: Tensor,
    ) -> None:
        """`selective_state_update` takes a value for each lane, and always a skip and a bias."""
        skip, dt_bias = (
            (torch.zeros_like(a) if each is None else each)[:, None].expand(x.shape[1:])
            for each in (skip, dt_bias)
        )
        state_update(
            state, x, dt[..., None].expand(x.shape), a[:, None, None].expand(state.shape[1:]), b, c,
            skip, dt_bias, z=gate, dt_softplus=True, state_batch_indices=draft_slots, out=out,
            num_accepted_tokens=num_accepted, cu_seqlens=query_start,
        )

    ssm_drafts = kernel("ssm", **NULL_BLOCK, **SSM)(update)

    @kernel("ssm", **NULL_BLOCK, **SSM)
    def ssm_decode(
        x: Tensor, dt: Tensor, a: Tensor, b: Tensor, c: Tensor, dt_bias: Tensor | None,
        skip: Tensor | None, gate: Tensor | None, state: Tensor, state_slots: Tensor, out: Tensor,
    ) -> None:
        update(x, dt, a, b, c, dt_bias, skip, gate, state, state_slots, None, None, out)


if planar := launcher("causal_conv1d_planar", f"{MODELS}.glm5next.nvidia.ops.kda_prefill_conv"):

    @kernel("causal_conv", dtypes=["bfloat16"], padding_slot=0, sizes=KDA_CONV)
    def glm_conv(
        x: Tensor, weight: Tensor, bias: Tensor | None, silu: bool, state: Tensor,
        state_slots: Tensor, query_start: Tensor, has_state: Tensor, out: Tensor,
    ) -> None:
        """`causal_conv1d_planar`, with all channels in one plane."""
        activation = "silu" if silu else None
        planar(
            x, weight, bias, state, query_start, state_slots, has_state, 1, activation, out[None],
        )


if packed_conv := launcher("packed_causal_conv1d_fn", f"{MODELS}.kimi_k3.nvidia.ops.kda_conv"):

    @kernel("causal_conv", dtypes=["float32"], padding_slot=0, sizes=KDA_CONV)
    def kimi_conv(
        x: Tensor, weight: Tensor, bias: Tensor | None, silu: bool, state: Tensor,
        state_slots: Tensor, query_start: Tensor, has_state: Tensor,
    ) -> Tensor:
        """`packed_causal_conv1d_fn`, whose weights and states are float32."""
        batch = query_start, state_slots, has_state
        return packed_conv(x, weight, bias, state, *batch, x.shape[1], "silu" if silu else None)[0]
