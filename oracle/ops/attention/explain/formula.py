"""Mistakes in the formula: arguments ignored or misplaced, heads, lanes and the LSE."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from oracle.ops.attention.explain.query import Change, Query, Terms
from oracle.ops.attention.explain.scales import idle_scales, wrong_scales
from oracle.ops.attention.masks.mask import TILES
from oracle.spec.definition import Mistake

LOG2E = math.log2(math.e)


def wrong_formulas(query: Query) -> Iterator[Mistake]:
    case = query.case
    groups = [
        (_softmax_scales, True),
        (_cache_scales, case.quantised),
        (idle_scales, case.idle_scales),
        (_parts_of_a_latent_key, case.latent and case.v_lanes < case.head_size),
        (wrong_scales, not case.formats[0].plain),
        (_softcap, case.softcap),
        (_alibi, case.alibi_slopes),
        (_sinks, case.sinks),
        (_heads, case.q_heads > 1),
        (_rows, query.row > 0),
        (_in_some_tiles, case.softcap or case.alibi_slopes),
        (_swapped, case.v_lanes == case.head_size),
        (_lanes, True),
        (_rescaling, True),
        (_lse, "lse" in query.call.outputs),
    ]
    for group, applies in groups:
        if applies:
            yield from (Mistake(*each) for each in group(query))


def rescaled(query: Query, scale: float) -> Terms:
    note = f"The output is that of a scale of {scale:.4g}, not {query.terms.scale:.4g}."
    return query.terms.but(scale=scale, note=note)


def _softmax_scales(query: Query) -> Iterator[tuple[str, str, Change]]:
    head, lanes = query.case.head_size, query.case.v_lanes

    def of(scale: Callable[[float], float]) -> Change:
        return lambda x: rescaled(x, scale(x.terms.scale))

    cause = "effective-scale"
    given = "ignored-scale" if query.op.kernel.names("scale") else cause
    yield given, "The scale is ignored: the kernel uses head^-1/2.", of(lambda _: head**-0.5)
    yield given, "The logits are not scaled.", of(lambda _: 1.0)
    yield cause, "The scale is applied twice.", of(lambda s: s * s)
    yield cause, "The logits are log2(e) too large, as if meant for exp2.", of(lambda s: s * LOG2E)
    headline = "The logits lack a factor of log2(e), as if exp2 were exp."
    yield cause, headline, of(lambda s: s / LOG2E)
    widths = {1 << (head - 1).bit_length(), *(-(-head // n) * n for n in (32, 64, 128)), lanes}
    for width in sorted(widths - {head}):
        what = f"a head padded to {width}" if width > head else f"the values' size, {width}"
        yield cause, f"The scale is that of {what}.", of(lambda _, n=width: n**-0.5)  # type: ignore[misc]


def _cache_scales(query: Query) -> Iterator[tuple[str, str, Change]]:
    def using(scales: Callable[[float, float], tuple[float, float]]) -> Change:
        def change(x: Query) -> Terms:
            k, v = scales(x.case.k_scale, x.case.v_scale)
            return x.terms.but(
                k=x.terms.k * (k / x.case.k_scale), v=x.terms.v * (v / x.case.v_scale)
            )

        return change

    yield "ignored-k-scale", "k_scale is ignored.", using(lambda k, v: (1, v))
    yield "ignored-v-scale", "v_scale is ignored.", using(lambda k, v: (k, 1))
    yield "ignored-k-scale-v-scale", "k_scale and v_scale are ignored.", using(lambda k, v: (1, 1))
    for headline, scales in {
        "k_scale and v_scale are swapped.": lambda k, v: (v, k),
        "V is scaled by k_scale.": lambda k, v: (k, k),
        "K is scaled by v_scale.": lambda k, v: (v, v),
        "K is divided by its scale.": lambda k, v: (1 / k, v),
        "V is divided by its scale.": lambda k, v: (k, 1 / v),
        "K and V are divided by their scales.": lambda k, v: (1 / k, 1 / v),
        "k_scale is applied twice.": lambda k, v: (k * k, v),
        "v_scale is applied twice.": lambda k, v: (k, v * v),
    }.items():
        yield "misordered-scales", headline, using(scales)
    if q_scale := query.case.q_scale:
        yield "ignored-q-scale", "q_scale is ignored.", lambda x: x.terms.but(q=x.terms.q / q_scale)


def _parts_of_a_latent_key(query: Query) -> Iterator[tuple[str, str, Change]]:
    """MLA kernels take two products, of the latent lanes and of the rotary ones."""

    def unscaled(rotary: bool, scale: Callable[[Query], float]) -> Change:
        def change(x: Query) -> Terms:
            part = (torch.arange(x.case.head_size) >= x.case.v_lanes) == rotary
            return x.terms.but(k=x.terms.k.where(~part, x.terms.k / scale(x)))

        return change

    for rotary, part in ((True, "rotary"), (False, "latent")):
        sentence = f"The product of the {part} lanes is not scaled."
        yield "effective-scale", sentence, unscaled(rotary, lambda x: x.terms.scale)
        sentence = f"k_scale is ignored in the {part} lanes of a key."
        yield "ignored-k-scale", sentence, unscaled(rotary, lambda x: x.case.k_scale)


def _softcap(query: Query) -> Iterator[tuple[str, str, Change]]:
    def times(factor: Callable[[Query], float]) -> Change:
        return lambda x: x.terms.but(softcap=(x.terms.softcap or 1) * factor(x))

    def formed(form: Callable[[Terms, Tensor, float], Tensor]) -> Change:
        def change(x: Query) -> Terms:
            terms = x.terms
            return terms.with_logits(form(terms, terms.products, terms.softcap or 1) + terms.bias)

        return change

    def after_bias(x: Query) -> Terms:
        return x.terms.with_logits(x.terms.capped(x.terms.products + x.terms.bias))

    def after_mask(x: Query) -> Terms:
        terms = x.terms.with_logits(x.terms.logits.where(x.terms.seen, -(x.terms.softcap or 0)))
        return terms.but(seen=torch.ones_like(terms.seen), note="Masked keys get the logit -cap.")

    cause = "misordered-softcap"
    yield "ignored-softcap", "The soft cap is ignored.", lambda x: x.terms.but(softcap=None)
    yield cause, "The cap is applied before the scale.", times(lambda x: x.terms.scale)
    yield cause, "The cap is applied before k_scale.", times(lambda x: x.case.k_scale)
    yield cause, "The cap is applied to logits in base 2.", times(lambda x: 1 / LOG2E)
    yield cause, "The cap is applied after the ALiBi bias.", after_bias
    yield cause, "The cap is applied after the mask.", after_mask
    forms: dict[str, Callable[[Terms, Tensor, float], Tensor]] = {
        "tanh is not multiplied by the cap.": lambda t, z, cap: t.capped(z) / cap,
        "The logits are not divided by the cap before tanh.": lambda t, z, cap: t.capped(z * cap),
        "The cap is applied twice.": lambda t, z, cap: t.capped(t.capped(z)),
    }
    yield from ((cause, headline, formed(form)) for headline, form in forms.items())


def _alibi(query: Query) -> Iterator[tuple[str, str, Change]]:
    def bias(of: Callable[[Query, Tensor], Tensor]) -> Change:
        return lambda x: x.terms.but(bias=of(x, x.terms.bias))

    yield "ignored-alibi-slopes", "The ALiBi slopes are ignored.", bias(lambda x, b: 0 * b)
    origin = "The ALiBi bias is 0 at {}, and not at the query: that moves the LSE and any sink."
    for headline, change in {
        "The ALiBi bias has the wrong sign.": lambda x, b: -b,
        "The ALiBi bias is added before the scale.": lambda x, b: b * x.terms.scale,
        "The ALiBi bias lacks the factor log2(e) of the logits.": lambda x, b: b / LOG2E,
        origin.format("the first key"): lambda x, b: b - b[0],
        origin.format("the last key"): lambda x, b: b - b[-1],
        origin.format("the first new token"): lambda x, b: b - b[x.past],
        origin.format("the key after the query"): lambda x, b: b - x.slope,
        origin.format("the query's index among the new tokens"): lambda x, b: b - b[x.index],
        "The positions of the ALiBi bias wrap at 16 bits.": _positions_in(torch.int16),
        "The positions of the ALiBi bias are rounded to bfloat16.": _positions_in(torch.bfloat16),
        "The positions of the ALiBi bias are rounded to float16.": _positions_in(torch.float16),
    }.items():
        yield "misordered-alibi", headline, bias(change)


def _positions_in(dtype: torch.dtype) -> Callable[[Query, Tensor], Tensor]:
    def bias(query: Query, _: Tensor) -> Tensor:
        keys = torch.arange(query.keys).to(dtype).double()
        return query.slope * (keys - keys[query.position])

    return bias


def _sinks(query: Query) -> Iterator[tuple[str, str, Change]]:
    def sink(of: Callable[[Query, float], float]) -> Change:
        return lambda x: x.terms.but(sink=of(x, x.terms.sink))

    def per_split(x: Query) -> list[Terms]:
        counts = {2, *(-(-x.keys // n) for n in (x.case.page_size, *TILES, 512))} | {1, 3, 4, 8, 16}
        note = "{} counted it {} times.".format
        sink = x.terms.sink
        return [x.terms.but(sink=sink + math.log(n), note=note(x.name, n)) for n in sorted(counts)]

    yield "ignored-sinks", "The sinks are ignored.", sink(lambda x, s: -math.inf)
    for headline, change in {
        "The sink is multiplied by the scale.": lambda x, s: s * x.terms.scale,
        "The sink lacks the factor log2(e) of the logits.": lambda x, s: s / LOG2E,
        "The sink is capped.": lambda x, s: float(x.terms.capped(torch.tensor(s))),
    }.items():
        yield "misordered-sinks", headline, sink(change)
    yield "misordered-sinks", "The sink is counted more than once.", per_split


def _heads(query: Query) -> Iterator[tuple[str, str, Change]]:
    def kv(what: str) -> Change:
        def reading(x: Query, g: int) -> Terms:
            parts = {
                name.lower(): {"K": x.k_of, "V": x.v_of}[name](g) for name in what.split(" and ")
            }
            note = f"Query head {x.head} reads {what} of KV head {g}, and should read {x.kv_head}."
            return x.terms.but(**parts, note=note)

        return lambda x: [reading(x, g) for g in range(x.case.kv_heads)]

    def own(what: str, of: Callable[[Query, int], Terms]) -> Change:
        note = "Query head {} has the {} of head {}.".format
        return lambda x: [of(x, h).but(note=note(x.head, what, h)) for h in range(x.case.q_heads)]

    def other(x: Query, head: int) -> Terms:
        return Query(x.op, x.call, x.row, head).terms

    cause, case = "head-mapping", query.case
    for what in ("K and V", "K", "V") if case.kv_heads > 1 else ():
        yield cause, "Query heads are paired with the wrong KV heads.", kv(what)
    yield cause, "A head gets the result of another.", own("result", other)
    yield cause, "A head reads another's query.", own("q", lambda x, h: x.terms.but(q=x.q_of(h)))
    if case.alibi_slopes:
        change = own("slope", lambda x, h: x.terms.but(bias=other(x, h).bias))
        yield cause, "A head gets the ALiBi slope of another.", change
    if case.sinks:
        change = own("sink", lambda x, h: x.terms.but(sink=other(x, h).sink))
        yield cause, "A head gets the sink of another.", change


def _rows(query: Query) -> Iterator[tuple[str, str, Change]]:
    def reading(row: Callable[[Query], int]) -> Change:
        return lambda x: x.terms.but(q=Query(x.op, x.call, row(x), x.head).q_of(x.head))

    rows: dict[str, Callable[[Query], int]] = {
        "Every sequence reads q from row 0 on.": lambda x: x.index,
        "Every query of a sequence reads the q of its first.": lambda x: x.row - x.index,
        "Each query reads the row of q before its own.": lambda x: max(x.row - 1, 0),
    }
    yield from (("wrong-index", headline, reading(row)) for headline, row in rows.items())


def _in_some_tiles(query: Query) -> Iterator[tuple[str, str, Change]]:
    """Kernels have one loop for whole tiles and one for the rest, and may mend only one."""

    def lacking(size: int, whole: bool, **off: object) -> Change:
        def change(x: Query) -> Terms:
            inside = (torch.arange(x.keys) < x.keys // size * size) == whole
            bare = x.terms.but(**off) if off else x.terms.but(bias=0 * x.terms.bias)
            return x.terms.with_logits(bare.logits.where(inside, x.terms.logits))

        return change

    for size, whole in itertools.product(TILES, (True, False)):
        where = f"left out in {'whole tiles' if whole else 'a last, partial tile'} of {size}."
        if query.case.alibi_slopes and size <= query.keys:
            yield "ignored-alibi-slopes", f"The ALiBi bias is {where}", lacking(size, whole)
        if query.case.softcap and size <= query.keys:
            yield "ignored-softcap", f"The soft cap is {where}", lacking(size, whole, softcap=None)


def _swapped(query: Query) -> Iterator[tuple[str, str, Change]]:
    cause = "misordered-kv"
    yield cause, "K and V are swapped.", lambda x: x.terms.but(k=x.terms.v, v=x.terms.k)
    yield cause, "K is read in place of V.", lambda x: x.terms.but(v=x.terms.k)


def _lanes(query: Query) -> Iterator[tuple[str, str, Change]]:
    def cut(name: str, kept: int) -> Change:
        def change(x: Query) -> Terms:
            whole = getattr(x.terms, name)
            return x.terms.but(**{name: whole * (torch.arange(whole.shape[-1]) < kept)})

        return change

    case = query.case
    for name, size, fate in (
        ("q", case.head_size, "left out of q.k"),
        ("v", case.v_lanes, "0 in out"),
    ):
        ends = {size - 1, size // 2, case.v_lanes, *(size // n * n for n in TILES), *TILES}
        for kept in sorted(end for end in ends if 0 < end < size):
            lanes = f"Lanes {kept}..{size - 1} are" if kept < size - 1 else "The last lane is"
            yield "dropped-lanes", f"{lanes} {fate}.", cut(name, kept)


def _rescaling(query: Query) -> Iterator[tuple[str, str, Change]]:
    """Each tile's terms stay relative to some maximum of its own, and not to the final one."""

    def stale(size: int, level: Callable[[Tensor], Tensor], sums: bool, total: bool) -> Change:
        def change(x: Query) -> Terms:
            logits = x.terms.logits.masked_fill(~x.terms.seen, -math.inf)
            tiles = torch.nn.functional.pad(logits, (0, -x.keys % size), value=-math.inf)
            levels = level(tiles.view(-1, size))
            lag = (levels.max() - levels).repeat_interleave(size)[: x.keys].nan_to_num(0, 0, 0)
            v = x.terms.v * (lag * (sums - total)).exp()[:, None]
            return x.terms.but(v=v, bias=x.terms.bias + lag * total)

        return change

    def running(tiles: Tensor) -> Tensor:
        return tiles.amax(1).cummax(0).values

    cause = "missing-rescale"
    for size in sorted(n for n in {query.case.page_size, 8, *TILES, 512} if n < query.keys):
        rises = f"not rescaled when a tile of {size} raises the maximum."
        yield cause, f"The sum of values is {rises}", stale(size, running, True, False)
        yield cause, f"The denominator is {rises}", stale(size, running, False, True)
        yield cause, f"The partial sums are {rises}", stale(size, running, True, True)
        headline = f"Splits of {size} are added without regard to their maxima."
        yield cause, headline, stale(size, lambda tiles: tiles.amax(1), True, True)
        headline = f"Splits of {size} are averaged, and not weighted by their LSE."
        yield cause, headline, stale(size, lambda tiles: tiles.logsumexp(1), True, True)


def _lse(query: Query) -> Iterator[tuple[str, str, Change]]:
    def returns(lse: Callable[[Tensor, Tensor], Tensor]) -> Change:
        return lambda x: x.terms.but(lse=lse)

    def without_sink(x: Query) -> Terms:
        return x.terms.but(lse=lambda lse, top: x.terms.logits[x.terms.seen].logsumexp(0))

    def merged_by_log2(x: Query) -> list[Terms]:
        logits = x.terms.logits[x.terms.seen]
        even = {-(-len(logits) // n) for n in range(2, 17)}
        sizes = {-(-size // n) * n for size in even for n in (1, x.case.page_size, 32, 64)}
        return [x.terms.but(lse=_log2_of_splits(logits, n)) for n in sorted({*sizes, *TILES, 512})]

    unit = math.log(query.op.options.lse_base)
    bases = {
        "The LSE adds a natural maximum to a log2.": lambda s, m: m + (s - m) * LOG2E,
        "The LSE adds a maximum in base 2 to a natural log.": lambda s, m: m * LOG2E + s - m,
    }
    values = {
        "The LSE lacks the maximum that was subtracted.": lambda s, m: s - m,
        "The LSE is the largest logit alone.": lambda s, m: m,
        "The LSE is a sum whose log was not taken.": lambda s, m: (s - m).exp() * unit,
        "The LSE has the wrong sign.": lambda s, m: -s,
    }
    for cause, changes in (("lse-base", bases), ("lse-value", values)):
        yield from ((cause, headline, returns(lse)) for headline, lse in changes.items())
    if query.case.sinks:
        yield "lse-value", "The LSE leaves the sink out.", without_sink
    if query.call.violation and query.call.violation.evidence["result"] == "lse":
        yield "lse-base", "The merge of splits adds a log2 to their largest LSE.", merged_by_log2


def _log2_of_splits(logits: Tensor, size: int) -> Callable[[Tensor, Tensor], Tensor]:
    padded = torch.nn.functional.pad(logits, (0, -len(logits) % size), value=-math.inf)
    largest = padded.view(-1, size).logsumexp(1).max()
    return lambda lse, _: largest + (lse - largest) * LOG2E
