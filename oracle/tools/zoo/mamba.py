"""Plain kernels of `causal_conv` and `ssm`: a token at a time, and in chunks."""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch import Tensor

from oracle.tools.zoo.entry import Plain, Steps


def each_sequence(s: Steps) -> Iterator[None]:
    """Set the rows, the slots and the stored state of each sequence that has work."""
    slots = s.state_slots[:, None] if s.draft_slots is None else s.draft_slots
    starts = range(len(slots) + 1) if s.query_start is None else s.query_start.tolist()
    for s.seq, s.slots in enumerate(slots.tolist()):
        s.first, s.end = starts[s.seq], starts[s.seq + 1]
        s.idle = s.first == s.end or s.slots[0] == s.padding_slot
        if s.idle:
            continue
        s.accepted = 1 if s.num_accepted is None else int(s.num_accepted[s.seq])
        s.stored = s.state[s.slots[0 if s.draft_slots is None else s.accepted - 1]]
        s.known = s.has_state is None or bool(s.has_state[s.seq])
        s.initial = s.stored if s.known else torch.zeros_like(s.stored)
        yield


def causal_conv(s: Steps) -> Tensor:
    out, width = torch.zeros_like(s.x), s.weight.shape[1]
    for _ in each_sequence(s):
        s.past = s.initial[:, s.accepted - 1 :][:, : width - 1]
        s.h = torch.cat([s.past.T, s.x[s.first : s.end]])
        s.windows = s.h.float().unfold(0, width, 1)
        s.products = s.windows * s.weight.float()
        s.y = s.products.sum(2) + (0 if s.bias is None else s.bias.float())
        s.activated = s.y * s.y.sigmoid() if s.silu else s.y
        out[s.first : s.end] = s.activated
        s.kept = s.h[1 - width :] if s.num_accepted is None else s.h[1:]
        s.stored[:, : len(s.kept)] = s.kept.T
    return out


def ssm(s: Steps) -> Tensor:
    """`scan` takes a sequence's rows from the state `carried` on, and fills `y`."""
    s.raw = s.dt.float() + (0 if s.dt_bias is None else s.dt_bias)
    s.d = torch.nn.functional.softplus(s.raw)
    s.log_decay = s.a * s.d
    s.group = torch.arange(len(s.a), device=s.x.device) // (len(s.a) // s.b.shape[1])
    s.y = torch.zeros_like(s.x, dtype=torch.float32)
    for _ in each_sequence(s):
        s.carried = s.initial.to(torch.float32, copy=True)
        s.scan(s)
        if s.draft_slots is None:
            s.final = s.carried
            s.stored.copy_(s.final)
    s.skipped = s.y if s.skip is None else s.y + s.skip[:, None] * s.x
    s.factor = 1 if s.gate is None else torch.nn.functional.silu(s.gate.float())
    return (s.skipped * s.factor).to(s.x.dtype)


def by_token(s: Steps) -> None:
    for row in range(s.first, s.end):
        written = (s.d[row, :, None] * s.x[row])[..., None] * s.b[row, s.group, None]
        s.carried = s.log_decay[row, :, None, None].exp() * s.carried + written
        s.y[row] = (s.carried * s.c[row, s.group, None]).sum(2)
        if s.draft_slots is not None:
            s.state[s.slots[row - s.first]] = s.carried


def by_chunk(s: Steps) -> None:
    """Chunks are cut by the batch's rows, so running sums may begin in an earlier sequence."""
    for start in range(s.first - s.first % s.chunk, s.end, s.chunk):
        s.rows = slice(max(start, s.first), min(start + s.chunk, s.end))
        s.terms = torch.nn.functional.pad(s.log_decay[start : s.rows.stop].T, (1, 0))
        s.sums = s.terms.cumsum(1)
        before, g = s.sums[:, s.rows.start - start :, None].tensor_split([1], 1)  # heads first
        x, d = s.x[s.rows].transpose(0, 1).float(), s.d[s.rows].T[..., None]
        b, c = (each[s.rows, s.group].transpose(0, 1).float() for each in (s.b, s.c))
        s.gaps = g - g.mT
        s.decays = s.gaps.exp().tril()
        s.scores = c @ b.mT * s.decays * d.mT
        s.incoming = s.carried
        s.y[s.rows] = (s.scores @ x + c @ s.incoming.mT * (g - before).exp()).transpose(0, 1)
        s.keys = b * d * s.decays[:, -1, :, None]
        s.carried = (g[:, -1:] - before).exp() * s.carried + x.mT @ s.keys


_UNNAMED = "query_start has_state draft_slots num_accepted padding_slot bias silu dt_bias skip gate"
_DEFAULTS = dict.fromkeys(_UNNAMED.split())
_BATCH = "state state_slots query_start has_state"
CONV = Plain("causal_conv", causal_conv, f"x weight bias silu {_BATCH}", _DEFAULTS)
CONV_DRAFTS = CONV.but("num_accepted", without="has_state")
_SSM = f"x dt a b c dt_bias skip gate {_BATCH}"
STEPWISE = Plain("ssm", ssm, _SSM, dict(_DEFAULTS, scan=by_token))
CHUNKED = Plain("ssm", ssm, _SSM, dict(_DEFAULTS, scan=by_chunk, chunk=64))
SSM_DRAFTS = STEPWISE.but("draft_slots num_accepted", without="state_slots has_state")
