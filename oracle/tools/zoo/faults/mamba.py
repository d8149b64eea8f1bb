"""Faults of `causal_conv` and `ssm`, and honest kernels that round all that they may."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from oracle.tools.zoo import entry as kind
from oracle.tools.zoo.entry import Steps
from oracle.tools.zoo.mamba import CHUNKED, CONV, CONV_DRAFTS, SSM_DRAFTS, STEPWISE
from oracle.tools.zoo.slips import changed, rounded

DTYPES = ["bfloat16", "float16", "float32"]
LOG2_E = math.log2(math.e)


def _in_dtype(*steps: str) -> dict[str, Callable[[Steps], Tensor]]:
    return {step: lambda s, step=step: rounded(getattr(s, step), s.x.dtype) for step in steps}  # type: ignore[misc]


def _adding_1(s: Steps) -> Tensor:
    """The softplus of Triton kernels, which loses a small step."""
    return (s.raw.exp() + 1).log()


def _serial_sums(s: Steps) -> Tensor:
    """torch's own running sums on a CPU are float64."""
    return torch.from_numpy(s.terms.cpu().numpy().cumsum(1)).to(s.terms.device)


def _tree_sums(s: Steps) -> Tensor:
    """A parallel scan in base 2, in which neighbouring sums round differently."""
    sums, step = s.terms * LOG2_E, 1
    while step < sums.shape[1]:
        sums, step = sums + torch.nn.functional.pad(sums[:, :-step], (step, 0)), 2 * step
    return sums / LOG2_E


def _restarted(s: Steps, rows: int) -> Tensor:
    """The windows of a kernel whose blocks do not reach back into the block before."""
    token, tap = (torch.arange(n, device=s.x.device) for n in s.windows.shape[::2])
    lost = (token[:, None] >= rows) & (token[:, None] % rows + tap < len(tap) - 1)
    return s.windows * ~lost[:, None]


_OPERANDS = _in_dtype("scores", "incoming", "keys")

# fmt: off
CONV.but(dtypes=DTYPES, padding_slot=-1).honest("conv_rounded_products", **_in_dtype("products"),
    activated=lambda s: s.y / (1 + (-LOG2_E * s.y).exp2()) if s.silu else s.y)
CONV.but(padding_slot=0, assumes=["finite_unused_slots"]).honest("conv_rounded_sum",
    initial=lambda s: s.stored * s.known, **_in_dtype("y"))
CONV_DRAFTS.but(padding_slot=0).honest("conv_drafts", **_in_dtype("products"))
STEPWISE.but(without="query_start", dtypes=DTYPES, padding_slot=0).honest("ssm_decode", d=_adding_1)
SSM_DRAFTS.but(padding_slot=-1).honest("ssm_drafts")
CHUNKED.but(dtypes=DTYPES, padding_slot=-1).honest("ssm_chunks_of_256", **_OPERANDS,
    chunk=256, d=_adding_1, sums=_serial_sums)
CHUNKED.honest("ssm_chunks_of_48", **_OPERANDS, chunk=48, sums=_tree_sums)

CONV.fault("conv_taps_reversed", kind.MATHS, "misordered-taps", 1,
    weight=lambda s: s.weight.flip(1))
CONV.fault("conv_restarts_at_256", kind.EDGE, "lost-state", 257,
    windows=lambda s: _restarted(s, 256))
CONV.fault("conv_short_sequence_drops_state", kind.ODD, "short-sequence prefix", 1,
    kept=lambda s: changed(s.kept, slice(max(len(s.kept) - (s.end - s.first), 0))))
CONV.fault("conv_silu_overflows", kind.RANGE, "overflow", 1, when=lambda s: s.silu,
    activated=lambda s: s.y * s.y.exp() / (1 + s.y.exp()))
CONV.fault("conv_stale_state_times_zero", kind.STALE, "leaked-slot stale-slots", 1,
    initial=lambda s: s.stored * s.known)
CONV_DRAFTS.fault("conv_accepts_one_draft", kind.IGNORED, "wrong-draft", 1, accepted=1)

CHUNKED.fault("ssm_groups_interleaved", kind.MATHS, "wrong-group", 1,
    group=lambda s: torch.arange(len(s.a), device=s.x.device) % s.b.shape[1])
CHUNKED.fault("ssm_softplus_stops_at_20", kind.RANGE, "clamped-step", 1,
    d=lambda s: s.d.clamp(max=20))
CHUNKED.fault("ssm_masks_after_exp", kind.RANGE, "overflow", 2,
    decays=lambda s: s.gaps.exp() * torch.ones_like(s.gaps).tril())
CHUNKED.fault("ssm_lone_last_row_not_stored", kind.EDGE, "early-state", 65,
    final=lambda s: s.incoming if (s.end - s.first) % 64 == 1 < s.end - s.first else s.final)
SSM_DRAFTS.fault("ssm_starts_one_draft_late", kind.MATHS, "wrong-draft", 1,
    accepted=lambda s: min(s.accepted + 1, len(s.slots)))
