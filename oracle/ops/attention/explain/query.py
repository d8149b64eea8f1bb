"""One head of one query: small enough to recompute under a hundred hypotheses at any size."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import Any

import torch
from torch import Tensor

from oracle.core.compare import shares
from oracle.core.explain import Call, Fit, fit_within, numbered
from oracle.core.op import Outputs
from oracle.ops.attention.arguments import arguments
from oracle.ops.attention.batch import Batch, Tokens
from oracle.ops.attention.case import AttentionCase
from oracle.ops.attention.expected import AttentionJudge
from oracle.ops.attention.masks.mask import Viewpoint

_MANY_KEYS = 1024


@dataclass(frozen=True)
class Terms:
    """What one row of the output is made of, in float64. A hypothesis changes some of it."""

    q: Tensor  # [head]
    k: Tensor  # [keys, head]
    v: Tensor  # [keys, value_size]
    seen: Tensor  # [keys]: how often each is counted
    bias: Tensor  # [keys]
    scale: float
    softcap: float | None
    sink: float
    lse: Callable[[Tensor, Tensor], Tensor] | None = None  # from the true LSE and the top logit
    note: str = ""  # the change, in words

    def but(self, **changes: Any) -> Terms:
        return replace(self, **changes)

    @cached_property
    def products(self) -> Tensor:
        return self.scale * (self.k @ self.q)

    @property
    def logits(self) -> Tensor:
        return self.capped(self.products) + self.bias

    def capped(self, x: Tensor) -> Tensor:
        return x if self.softcap is None else self.softcap * torch.tanh(x / self.softcap)

    def with_logits(self, logits: Tensor) -> Terms:
        return self.but(bias=self.bias + logits - self.logits)


@dataclass(frozen=True)
class Query:
    """A row and a head of one call's output."""

    op: AttentionJudge
    call: Call
    row: int
    head: int

    @property
    def batch(self) -> Batch:
        return self.call.inputs

    @property
    def case(self) -> AttentionCase:
        return self.batch.case

    @cached_property
    def sequence(self) -> int:
        return next(s for s, rows in enumerate(self.batch.row_ranges) if self.row < rows.stop)

    @property
    def tokens(self) -> Tokens:
        return self.batch.sequences[self.sequence]

    @property
    def keys(self) -> int:
        return len(self.tokens.k)

    @property
    def past(self) -> int:
        return self.keys - len(self.tokens.q)

    @cached_property
    def index(self) -> int:
        """Its place among the sequence's queries."""
        return self.row - self.batch.row_ranges[self.sequence].start

    @property
    def position(self) -> int:
        return self.past + self.index

    @cached_property
    def viewpoint(self) -> Viewpoint:
        masks = self.case.masks_with(self.case.span_rows[self.sequence])
        place = self.position, self.past, self.keys, self.case.page_size, self.sequence
        given = None if self.case.ordinary else cache(self._row_of)
        return Viewpoint(masks, *place, self.batch.tables, "no_prefix" in self.op.waived, given)

    def _row_of(self, argument: str) -> Tensor:
        make = arguments(self.batch)[argument]
        assert callable(make)
        return make()[self.row]

    @property
    def kv_head(self) -> int:
        return self.head // (self.case.q_heads // self.case.kv_heads)

    @property
    def slope(self) -> float:
        return self.case.alibi_slopes[self.head] if self.case.alibi_slopes else 0.0

    @property
    def name(self) -> str:
        sequence = f" of sequence {self.sequence}" if self.case.num_seqs > 1 else ""
        head = f", head {self.head}," if self.head else ""
        return f"Query {self.index}{sequence}{head}"

    def place_of(self, key: int) -> str:
        column, row = divmod(key, self.case.page_size)
        return f"page {int(self.batch.placement.table[self.sequence, column])}, row {row}"

    def saw(self, seen: Tensor) -> str:
        """What the query saw against what it should, with the place of the first difference."""
        right = self.terms.seen
        key = int((seen != right).nonzero()[0])
        twice = f", {numbered('key', seen > 1)} more than once," if (seen > 1).any() else ""
        should = numbered("key", right).split(" ", 1)[1]
        saw = f"{self.name} saw {numbered('key', seen > 0)}{twice} and should see {should}"
        return f"{saw} (key {key}: {self.place_of(key)})."

    def q_of(self, head: int) -> Tensor:
        return self.tokens.q[self.index, head].double() * (self.case.q_scale or 1.0)

    def k_of(self, kv_head: int) -> Tensor:
        return self.tokens.k[:, kv_head].double() * self.case.k_scale

    def v_of(self, kv_head: int) -> Tensor:
        return self.tokens.v[:, kv_head].double() * self.case.v_scale

    @cached_property
    def terms(self) -> Terms:
        case = self.case
        return Terms(
            *(self.q_of(self.head), self.k_of(self.kv_head), self.v_of(self.kv_head)),
            seen=self.viewpoint.seen,
            bias=self.slope * (self.viewpoint.key - self.position).double(),
            scale=case.softmax_scale,
            softcap=case.softcap,
            sink=case.sinks[self.head] if case.sinks else -math.inf,
        )

    # Results, each as one vector: the output's lanes and, if the kernel returns it, the LSE.

    @cached_property
    def got(self) -> Tensor:
        return self.pick(self.call.outputs)

    def pick(self, outputs: Outputs) -> Tensor:
        out = outputs["out"][self.row, self.head].cpu().double()
        lse = outputs["lse"][self.row, self.head].cpu() if "lse" in self.call.outputs else out[0]
        return self._vector(out, lse.double() * math.log(self.op.options.lse_base))

    @cached_property
    def right(self) -> tuple[Tensor, Tensor]:
        """The reference's result and its bound."""
        case, terms = self.case, self.terms
        stop = case.key_range(self.position, self.keys, 1, case.span_rows[self.sequence]).stop
        keys = slice(int(terms.seen.byte().argmax()), stop)
        alone = Tokens(terms.q, terms.k[keys], terms.v[keys], terms.seen[None, keys])
        slopes = case.alibi_slopes and (self.slope,)
        return self._expect(alone, terms.sink, alibi_slopes=slopes, softcap=case.softcap)

    def accepts(self, got: Tensor) -> bool:
        return bool(shares(got, *self.right).max() <= 1)

    @cached_property
    def wrong(self) -> bool:
        return not self.accepts(self.got)

    @property
    def alike(self) -> bool:
        return self.call.alike

    def fit(self, terms: Terms) -> Fit:
        """How well these terms reproduce what the kernel returned."""
        if not terms.seen.any():  # kernels differ on 0 / 0
            empty = self.got[: self.case.v_lanes].nan_to_num(0).eq(0).all()
            return Fit.LOOSELY if empty else Fit.NO
        if (self.keys > _MANY_KEYS or self.case.ordinary) and self._far_from(terms):
            return Fit.NO
        (right, bound), (changed, own_bound) = self.right, self._changed(terms)
        # The true bound has terms for the cap and the bias. They shrink with the output.
        lanes = self.case.v_lanes
        ratio = _ratio(changed[:lanes], right[:lanes]).clamp(max=1)
        bound = torch.cat([bound[:lanes] * ratio, bound[lanes:]])
        return fit_within(self.got, changed, right, torch.fmax(bound, own_bound))

    def _far_from(self, terms: Terms) -> bool:
        """A test without a new bound, which spares most hypotheses the cost of one."""
        logits = terms.logits + terms.seen.double().log()
        weights = torch.cat([logits, torch.tensor([terms.sink])]).softmax(0)[:-1]
        got, right, bound = (x[: self.case.v_lanes] for x in (self.got, *self.right))
        changed = weights @ terms.v
        growth = _ratio(changed, right).clamp(min=1)
        near = float(shares(got, changed, bound * growth).max())  # a larger output errs by more
        far = float(shares(got, right, bound).max())
        return near > max(far / 2, 1 if self.case.ordinary else 4)

    def _changed(self, terms: Terms) -> tuple[Tensor, Tensor]:
        """The reference on the keys that are counted. One more lane of q and K adds the bias."""
        keys = torch.repeat_interleave(terms.seen.long())
        products, logits = terms.products, terms.logits[keys]
        squeeze = (terms.capped(products) / products).nan_to_num(1)
        shift = float(terms.bias[keys[logits.argmax()]])  # a large bias would widen the bound
        k = torch.cat([terms.k * squeeze[:, None], (terms.bias[:, None] - shift) / terms.scale], 1)
        tokens = Tokens(torch.cat([terms.q, torch.ones(1)]), k[keys], terms.v[keys])
        result, bound = self._expect(tokens, terms.sink - shift, scale=terms.scale)
        if "lse" in self.call.outputs:
            lse = result[-1] + shift
            result[-1] = terms.lse(lse, logits.max().clamp(min=terms.sink)) if terms.lse else lse
        return result, bound

    def _expect(self, tokens: Tokens, sink: float, **features: object) -> tuple[Tensor, Tensor]:
        plain = dict.fromkeys(("softcap", "alibi_slopes", "q_scale"))
        case = self.case.with_lengths([(1, len(tokens.k))]).but(
            **plain | features,
            heads=(1, 1),
            sinks=None if sink == -math.inf else (sink,),
            k_scale=1.0,
            v_scale=1.0,
            padding_rows=0,
        )
        for mask in case.masks:
            case = mask.without(case)
        one = Tokens(tokens.q[None, None], tokens.k[:, None], tokens.v[:, None], tokens.table)
        expected = self.op.expect(replace(self.batch, case=case, sequences=[one]))
        return (
            self._vector(expected.out[0, 0], expected.lse[0, 0]),
            self._vector(expected.out_bound[0, 0], expected.lse_bound[0, 0]),
        )

    def _vector(self, out: Tensor, lse: Tensor) -> Tensor:
        return torch.cat([out, lse[None]]) if "lse" in self.call.outputs else out


def _ratio(changed: Tensor, right: Tensor) -> Tensor:
    """Of their largest magnitudes, or 1 if that is not finite."""
    return (changed.abs().max() / right.abs().max()).nan_to_num(1, 1)


# The terms that a kernel with some mistake computes with, or several of which it takes one.
Change = Callable[[Query], Terms | Sequence[Terms]]


def wrong_queries(op: AttentionJudge, call: Call, most: int) -> list[Query]:
    """The worst query of a call, and other wrong ones from all over it."""
    evidence = call.violation.evidence if call.violation else {}
    if evidence.get("result") not in ("out", "lse"):
        return []
    wrong = evidence["wrong"]
    places = (wrong.any(2) if wrong.dim() == 3 else wrong).nonzero()
    spread = places[torch.linspace(len(places) - 1, 0, most - 1).long()].tolist()
    chosen = dict.fromkeys([evidence["index"][:2], *map(tuple, spread)])
    return [Query(op, call, row, head) for row, head in chosen]
