"""The likely mistakes in a kernel of `delta_rule`, each as the formula that it then computes."""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable
from types import SimpleNamespace

import torch
from torch import Tensor

from oracle.ops.state.delta.case import gates
from oracle.ops.state.delta.op import delta_rule
from oracle.reference import delta
from oracle.reference.state import Scanned
from oracle.spec.reference import call

# From the state, a token's decay, and its key, value and beta: the new state, and the one read.
Step = Callable[[Tensor, Tensor, Tensor, Tensor, Tensor], tuple[Tensor, Tensor]]


def _add(cause: str, sentence: str, formula: Callable[[SimpleNamespace], Scanned]) -> None:
    """The formula gets the arguments by name, with `beta` and `g` from any form of the gates."""

    def mistaken(**named: object) -> Scanned:
        beta, g = call(gates, named)
        return formula(SimpleNamespace(**named | {"beta": beta, "g": g}))

    vars(mistaken)["__signature__"] = inspect.signature(delta_rule.reference)
    delta_rule.mistake(cause, sentence)(mistaken)


def _changed(cause: str, sentence: str, **changes: Callable[[SimpleNamespace], object]) -> None:
    """The right recurrence on other arguments."""

    def formula(given: SimpleNamespace) -> Scanned:
        s = SimpleNamespace(**vars(given) | {name: x(given) for name, x in changes.items()})
        if "dt_bias" in changes and s.a_log is not None:
            s.beta, s.g = call(gates, vars(s))
        return _recurrence(s)

    _add(cause, sentence, formula)


def _stepped(cause: str, sentence: str, step: Step) -> None:
    """Another recurrence on the right arguments."""

    def formula(s: SimpleNamespace) -> Scanned:
        state, rows = s.state, []
        q, k = (_for_each_head(s, x)[..., None] for x in (s.q, s.k))
        decay = torch.atleast_3d(s.g.exp())[:, :, None]
        for t in range(len(q)):
            state, read = step(state, decay[t], k[t], s.v[t, ..., None], s.beta[t, :, None, None])
            rows.append(read @ q[t])
        return Scanned(s.scale * torch.stack(rows)[..., 0] if rows else s.v, state)

    _add(cause, sentence, formula)


def _recurrence(s: SimpleNamespace) -> Scanned:
    return delta.delta_rule(s.q, s.k, s.v, s.beta, s.g, s.state, scale=s.scale, l2norm=s.l2norm)


def _for_each_head(s: SimpleNamespace, x: Tensor) -> Tensor:
    """q or k as each head of v reads it."""
    return _normalised(s, x).repeat_interleave(s.v.shape[1] // x.shape[1], 1)


def _normalised(s: SimpleNamespace, x: Tensor, eps: float = 1e-6) -> Tensor:
    return delta.unit_length(x, eps) if s.l2norm else x


def _in_turn(s: SimpleNamespace, x: Tensor) -> Tensor:
    return x.repeat(1, s.v.shape[1] // x.shape[1], 1)


def _both(state: Tensor) -> tuple[Tensor, Tensor]:
    return state, state


def _undecayed_inverse(s: SimpleNamespace) -> Scanned:
    """Within one chunk. `fresh` is what its tokens have written, without any decay."""
    q, k = (_for_each_head(s, x)[..., None] for x in (s.q, s.k))
    state, incoming, fresh, rows = s.state, s.state, torch.zeros_like(s.state), []
    for t, f in enumerate(torch.atleast_3d(s.g.exp())[:, :, None]):
        incoming = f * incoming
        error = s.v[t, ..., None] - (incoming + fresh) @ k[t]
        written = s.beta[t, :, None, None] * error * k[t].mT
        state, fresh = f * state + written, fresh + written
        rows.append(state @ q[t])
    return Scanned(s.scale * torch.stack(rows)[..., 0] if rows else s.v, state)


def _undecayed_carry(s: SimpleNamespace) -> Scanned:
    """Within one chunk, the first state's own term in the new state lacks its decay."""
    out, state = _recurrence(s)
    return Scanned(out, state + s.state * (1 - torch.atleast_3d(s.g).sum(0).exp())[:, None])


def _undecayed_read(s: SimpleNamespace) -> Scanned:
    """The same term lacks its decay in `out`."""
    out, state = _recurrence(s)
    forgotten = _for_each_head(s, s.q) * (1 - torch.atleast_3d(s.g).cumsum(0).exp())
    return Scanned(out + s.scale * torch.einsum("hvk,thk->thv", s.state, forgotten), state)


# fmt: off
_add("undecayed-start", "The state that a chunk starts from is passed on without its decay.",
    _undecayed_carry)
_add("undecayed-start", "Queries read the state that a chunk starts from without its decay.",
    _undecayed_read)
_add("undecayed-inverse", "A chunk's triangular inverse leaves out the decay between its tokens.",
    _undecayed_inverse)
_stepped("late-decay", "The state decays after the update, and not before it.",
    lambda S, f, k, v, beta: _both(f * (S + beta * (v - S @ k) * k.mT)))
_stepped("undecayed-prediction", "v is corrected by the state from before its decay.",
    lambda S, f, k, v, beta: _both(f * S + beta * (v - S @ k) * k.mT))
_stepped("missing-correction", "v is added whole: what the state holds under k is not taken off.",
    lambda S, f, k, v, beta: _both(f * S + beta * v * k.mT))
_stepped("misplaced-beta", "beta scales v alone, and not the whole correction.",
    lambda S, f, k, v, beta: _both(f * S + (beta * v - f * S @ k) * k.mT))
_stepped("early-output", "A query reads the state before its own token has updated it.",
    lambda S, f, k, v, beta: (f * S + beta * (v - f * S @ k) * k.mT, f * S))

_changed("ignored-beta", "beta is ignored: the kernel uses 1.", beta=lambda s: s.beta * 0 + 1)
_changed("clamped-beta", "beta is cut off at 1.", beta=lambda s: s.beta.clamp(max=1))
_changed("ignored-decay", "The decay is ignored.", g=lambda s: s.g * 0)
_changed("decay-base", "The log decay is taken in base 2.", g=lambda s: s.g * math.log(2))
_changed("wrong-decay", "a_log is used without its exponential.",
    g=lambda s: s.g if s.a_log is None else (s.g.movedim(1, -1) * s.a_log / s.a_log.exp())
    .movedim(-1, 1))
_changed("shifted-decay", "Each token gets the decay of the one before it.",
    g=lambda s: torch.cat([s.g[:1] * 0, s.g[:-1]]))
_changed("one-decay", "Every channel gets the decay of the first.",
    g=lambda s: torch.atleast_3d(s.g)[..., 0])
_changed("ignored-dt_bias", "dt_bias is ignored.",
    dt_bias=lambda s: None if s.dt_bias is None else s.dt_bias * 0,
    channel_dt_bias=lambda s: None if s.channel_dt_bias is None else s.channel_dt_bias * 0)
_changed("wrong-head", "Head h reads head h % k_heads of q and k, and not h // group.",
    q=lambda s: _in_turn(s, s.q), k=lambda s: _in_turn(s, s.k))
_changed("wrong-scale", "The scale is V^-1/2.", scale=lambda s: s.v.shape[2] ** -0.5)
_changed("wrong-scale", "No scale is applied.", scale=lambda s: 1.0)
_changed("half-l2norm", "Only k is normalised.", l2norm=lambda s: False,
    k=lambda s: _normalised(s, s.k))
_changed("half-l2norm", "Only q is normalised.", l2norm=lambda s: False,
    q=lambda s: _normalised(s, s.q))
_changed("wrong-eps", "l2norm adds about 1e-5 under its root, and not 1e-6.",
    l2norm=lambda s: False,
    q=lambda s: _normalised(s, s.q, 1e-5), k=lambda s: _normalised(s, s.k, 1e-5))
_changed("wrong-eps", "l2norm adds next to nothing under its root, and not 1e-6.",
    l2norm=lambda s: False,
    q=lambda s: _normalised(s, s.q, 1e-24), k=lambda s: _normalised(s, s.k, 1e-24))
