"""Plain kernels of the delta rule: one token by token in float32, and one in chunks."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn.functional import softplus

from oracle.tools.zoo.entry import Plain, Steps

Rounding = Callable[[Tensor], Tensor]


def _batch(s: Steps) -> Tensor:
    """`s.scan` takes a sequence's rows from `s.carried` to `s.rows_out` and `s.after`."""
    _operands(s)
    s.slots = s.state_slots[:, None] if s.draft_slots is None else s.draft_slots
    starts = range(len(s.slots) + 1) if s.query_start is None else s.query_start.tolist()
    out = torch.zeros_like(s.v, memory_format=torch.contiguous_format)
    for seq, slots in enumerate(s.slots.tolist()):
        s.seq, s.rows = seq, slice(starts[seq], starts[seq + 1])
        s.length = s.rows.stop - s.rows.start
        s.skipped = slots[0] == s.padding_slot or not s.length
        if s.skipped:
            continue
        s.last_draft = 0 if s.num_accepted is None else int(s.num_accepted[seq]) - 1
        s.slot = slots[s.last_draft]
        s.held = s.state[s.slot].float()
        s.carried = s.held if s.has_state is None or s.has_state[seq] else torch.zeros_like(s.held)
        s.after = [s.carried]
        if s.length:
            s.scan(s, out[s.rows])
        s.final = s.after[-1]
        s.stores = list(
            zip(slots, s.after if s.num_accepted is not None else [s.final], strict=False)
        )
        for slot, state in s.stores:
            s.state[slot] = state
    return out


def _operands(s: Steps) -> None:
    """In float32, with a head of q and k for each head of v."""
    s.epsilon = 1e-6
    s.head = torch.arange(s.v.shape[1], device=s.v.device) // (s.v.shape[1] // s.k.shape[1])
    q, k = (x.float()[:, s.head] for x in (s.q, s.k))
    if s.l2norm:
        q, k = (x * (x.square().sum(-1, keepdim=True) + s.epsilon).rsqrt() for x in (q, k))
    s.queries, s.keys = q, k
    s.factor = s.q.shape[2] ** -0.5 if s.scale is None else s.scale
    if s.a_log is None:
        s.rates = s.beta.float()
        s.g = s.channel_log_decay if s.log_decay is None else s.log_decay[..., None]
        return
    if s.raw_decay is None:
        s.biased = s.channel_raw_decay.float() + s.channel_dt_bias
    else:
        s.biased = (s.raw_decay.float() + s.dt_bias)[..., None]
    s.speed = s.a_log.exp()[:, None]
    s.rates = s.max_beta * s.raw_beta.float().sigmoid()
    if s.min_log_decay is None:
        s.g = -s.speed * softplus(s.biased)
    else:
        s.g = s.min_log_decay * (s.speed * s.biased).sigmoid()


def _stepwise(s: Steps, out: Tensor) -> None:
    q, k, v = (x[s.rows, :, :, None].float() for x in (s.queries, s.keys, s.v))
    steps = zip(q, k, v, s.rates[s.rows, :, None, None], s.g[s.rows, :, None].exp(), strict=True)
    state, states, rows = s.carried, list[Tensor](), []
    for query, key, value, rate, decay in steps:
        s.before, s.key = state, key
        s.decayed = state * decay
        s.predicted = s.decayed @ key
        state = torch.addcmul(s.decayed, rate * (value - s.predicted), key.mT)
        rows.append(state @ query)
        states = [*states, state] if s.num_accepted is not None else [state]
    out.copy_(torch.stack(rows)[..., 0] * s.factor)
    s.after = states


def _chunked(s: Steps, out: Tensor) -> None:
    """Every operand of a product is rounded to the dtype. The carried state is not."""

    def narrow(x: Tensor) -> Tensor:
        return x.to(s.q.dtype).float()

    state = s.carried
    for first in range(0, s.length, s.chunk):
        s.first = first
        parts = (s.queries, s.keys, s.v, s.rates[..., None], s.g)
        q, k, v, rate, g = (
            x[s.rows][first : first + s.chunk].float().transpose(0, 1) for x in parts
        )
        q, k = narrow(q * s.factor if s.prescaled else q), narrow(k)
        s.chunk_keys, s.chunk_rates, s.sums = k, rate, g.cumsum(1)
        s.incoming = state
        old, grown, total = narrow(s.incoming).mT, s.sums.exp(), s.sums[:, -1:]
        s.mixed = rate * s.products(k, k, s.sums, narrow).tril(-1)
        eye = torch.eye(k.shape[1], device=k.device)
        s.inverse = narrow(torch.linalg.solve_triangular(eye + s.mixed, eye, upper=False))
        if s.by_factors:  # the WY form, in which the inverse is applied to keys and values apart
            w, u = (narrow(s.inverse @ narrow(rate * x)) for x in (k * grown, v))
            corrected = u - w @ old
        else:
            corrected = s.inverse @ narrow(rate * (v - narrow(k * grown) @ old))
        rows = narrow(q * grown) @ old + narrow(s.products(q, k, s.sums, narrow)) @ narrow(
            corrected
        )
        out[first : first + s.chunk] = (rows * (1 if s.prescaled else s.factor)).transpose(0, 1)
        s.kept = s.incoming * total.exp()
        state = s.kept + narrow(corrected).mT @ narrow(k * (total - s.sums).exp())
    s.after = [state]


def _decayed_products(a: Tensor, b: Tensor, sums: Tensor, narrow: Rounding) -> Tensor:
    """[heads, i, j]: a[i] . b[j] as it has decayed from token j to token i, and 0 for j > i."""
    decays = (sums[:, :, None] - sums[:, None]).clamp(max=0).exp()
    if sums.shape[2] == 1:
        return (a @ b.mT * decays[..., 0]).tril()
    return (a[:, :, None] * b[:, None] * decays).sum(-1).tril()


def _factored_products(a: Tensor, b: Tensor, sums: Tensor, narrow: Rounding) -> Tensor:
    """The same as one product. It needs a floor on the decays, short chunks and a wide range."""
    return (narrow(a * sums.exp()) @ narrow(b * (-sums).exp()).mT).tril()


_DEFAULTS = {
    **dict.fromkeys(("query_start", "has_state", "draft_slots", "num_accepted", "padding_slot")),
    **dict.fromkeys(("log_decay", "a_log", "raw_decay", "scale", "min_log_decay")),
    "l2norm": False,
    "max_beta": 1,
}
_WANTS = "q k v beta log_decay state state_slots query_start has_state scale l2norm"
_CHUNKS = {"scan": _chunked, "products": _decayed_products, "chunk": 64}
_CHUNKS |= {"prescaled": False, "by_factors": True}
STEPWISE = Plain(
    "delta_rule", _batch, _WANTS, _DEFAULTS | {"scan": _stepwise}, {"padding_slot": -1}
)
CHUNKED = Plain("delta_rule", _batch, _WANTS, _DEFAULTS | _CHUNKS, {"padding_slot": -1})


FACTORED = replace(
    CHUNKED, defaults={**CHUNKED.defaults, "products": _factored_products, "chunk": 16}
)


def by_channel(plain: Plain) -> Plain:
    return plain.but("channel_log_decay", without="log_decay")


def with_raw_gates(plain: Plain) -> Plain:
    return plain.but("a_log dt_bias raw_decay raw_beta", without="beta log_decay")


def with_raw_gates_by_channel(plain: Plain) -> Plain:
    return plain.but("a_log channel_dt_bias channel_raw_decay raw_beta", without="beta log_decay")


def with_drafts(plain: Plain) -> Plain:
    return plain.but("draft_slots num_accepted", without="state_slots")
