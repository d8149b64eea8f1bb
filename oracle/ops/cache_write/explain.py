"""Tested hypotheses of a wrong cache write."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from oracle.core.caller import Caller
from oracle.core.explain import (
    Call,
    Diagnosis,
    Fit,
    Hypothesis,
    agreed,
    investigate,
    stray_write,
    survivors,
    unwritten,
)
from oracle.core.formats import FORMATS, as_float32, bits, limits, saturate, torch_dtype
from oracle.core.op import Explanation, Op
from oracle.core.paged.case import HEAD_SCALES
from oracle.core.paged.formats.blocks import BlockScaled
from oracle.core.paged.formats.elements import viewed
from oracle.core.paged.op import PagedOp
from oracle.core.paged.pool import sides
from oracle.core.violation import Violation
from oracle.declare import dtype_name
from oracle.ops.cache_write.case import Write, WriteCase
from oracle.ops.cache_write.explain_blocks import wrong_blocks
from oracle.ops.cache_write.judge import STORED, judge_stored

_MOST_TOKENS = 256
_OTHER_LIMITS = (127, 224, 240, 448)  # of int8, of AMD's e4m3 as it is used and as it is, of e4m3


@dataclass(frozen=True)
class Side:
    """K or V of one call: some tokens, in float64, beside the other side's values and scale."""

    stored: Tensor
    given: Tensor
    scale: Tensor  # one, or one for each head
    other: Tensor
    other_scale: Tensor
    dtype: torch.dtype
    wrong: bool
    alike: bool

    @property
    def exact(self) -> Tensor:
        return self.given / self.scale

    def holds(self, exact: Tensor, rounding: Callable[..., Tensor] = saturate) -> Tensor:
        """Where the cache holds `exact`, rounded. Float32 arithmetic may tip a tie."""
        slack = 4 * FORMATS["float32"].unit
        rounded = [rounding(exact * (1 + side * slack), self.dtype).double() for side in (-1, 1)]
        copied = (self.stored == exact) & (self.dtype.itemsize > 1)
        return (self.stored == rounded[0]) | (self.stored == rounded[1]) | copied


Explains = Callable[[Side], Tensor]  # the elements that a mistake accounts for


def explain(op: Op, violation: Violation, caller: Caller | None) -> Explanation | None:
    steps = _misplaced, stray_write, unwritten, wrong_blocks, _values
    return investigate(op, violation, caller, *steps)


def _values(diagnosis: Diagnosis) -> Explanation | None:
    name, case = diagnosis.violation.evidence.get("result"), diagnosis.case
    if not diagnosis.first or name not in STORED or isinstance(case.formats[0], BlockScaled):
        return None
    probes = enumerate((case.probe, "normal", "ties", "patterns"), 1)
    alike = [case.but(probe=probe, seed=case.seed + step) for step, probe in probes]
    calls = diagnosis.calls(alike, _other_scales(diagnosis))
    index = STORED.index(name)
    hypotheses = [
        Hypothesis(Explanation(cause, headline), _fit(test))
        for cause, headline, test in (
            *_scalings(case, index),
            *_roundings(case),
            *_zeros(case, index),
        )
    ]
    return agreed(survivors(hypotheses, [_side(call, index) for call in calls]))


def _other_scales(diagnosis: Diagnosis) -> Iterator[WriteCase]:
    named = diagnosis.op.named_features() if diagnosis.case.quantised else []
    for probe, scales in (("normal", (0.37, 1.9)), ("ties", (2.3, 0.11))):
        pairs = zip(("k_scale", "v_scale"), map(as_float32, scales), strict=True)
        yield diagnosis.case.but(probe=probe, **{name: x for name, x in pairs if name in named})


def _side(call: Call, index: int) -> Side:
    """The wrong tokens, if there are any. The judge stops at K, so V is judged here."""
    write: Write = call.inputs
    real, name = write.slots >= 0, STORED[index]
    scales = [torch.as_tensor(each.divisor, dtype=torch.float64) for each in write.case.formats]
    both = list(zip((write.key[real], write.value[real]), scales, strict=True))
    (given, scale), (other, other_scale) = both[index], both[1 - index]
    other = torch.nn.functional.pad(other, (0, given.shape[2] - other.shape[2]))  # V may be narrow
    stored, tokens, wrong = call.outputs[name].flatten(2), torch.arange(len(given)), False
    try:
        judge_stored(name, stored, given, scale)
    except Violation as violation:
        tokens, wrong = tokens[violation.evidence["wrong"].flatten(1).any(1)], True
    values, given, other = (
        bits(x)[tokens[:_MOST_TOKENS]].view(x.dtype).double() for x in (stored, given, other)
    )
    return Side(values, given, scale, other, other_scale, stored.dtype, wrong, call.alike)


def _fit(test: Explains) -> Callable[[Side], Fit]:
    return lambda side: Fit.CLOSELY if test(side).all() else Fit.NO


def _scalings(case: WriteCase, index: int) -> Iterator[tuple[str, str, Explains]]:
    (own, other), name = (
        ("KV", "VK")[index],
        (HEAD_SCALES if case.k_head_scales else ("k_scale", "v_scale"))[index],
    )
    if case.k_head_scales:
        headline = f"Every head of {own} is divided by the scale of head 0."
        yield "wrong-scale-index", headline, lambda s: s.holds(s.given / s.scale[0])
    yield f"ignored-{own.lower()}-scale", f"{name} is ignored.", lambda s: s.holds(s.given)
    cause = "misordered-scales"
    headline = f"{own} is multiplied by {name}, not divided."
    yield cause, headline, lambda s: s.holds(s.given * s.scale)
    yield cause, f"{own} is divided by {other}'s scale.", lambda s: s.holds(s.given / s.other_scale)
    yield cause, f"{name} is applied twice.", lambda s: s.holds(s.exact / s.scale)
    headline = f"{other} is stored where {own} belongs."
    yield "misordered-kv", headline, lambda s: s.holds(s.other / s.other_scale)
    yield "misordered-kv", headline, lambda s: s.holds(s.other / s.scale)


def _roundings(case: WriteCase) -> Iterator[tuple[str, str, Explains]]:
    if case.stored != torch_dtype(case.dtype):
        headline = f"Values beyond the range of {dtype_name(case.stored)} are not clamped to it."
        yield "missing-saturation", headline, _unclamped
        for most in _OTHER_LIMITS:
            if most < limits(case.stored)[1]:
                headline = f"Values are clamped to {most:g}, and not to the cache's own range."
                yield "wrong-saturation", headline, _clamped(most)
        headline = "Values are rounded {}, not to the nearest."
        yield "truncation", headline.format("toward zero"), lambda s: s.holds(s.exact, _toward_zero)
        yield "truncation", headline.format("down"), lambda s: s.holds(s.exact, _down)
    if case.stored.is_floating_point:
        yield "overflow", "Subnormal values are flushed to zero.", _flushed
    for dtype in (torch.bfloat16, torch.float16):
        yield from _narrowed(dtype)


def _zeros(case: WriteCase, side: int) -> Iterator[tuple[str, str, Explains]]:
    def past(index: Tensor, kept: int) -> Explains:
        return lambda s: torch.where(index < kept, s.holds(s.exact), s.stored == 0)

    lanes = (case.head_size, case.v_lanes)[side]
    element = torch.arange(case.kv_heads * lanes).view(case.kv_heads, -1)
    for unit, index in (("head", element[0]), ("token", element)):
        for kept in (2**power for power in range(4, (index.numel() - 1).bit_length())):
            headline = f"Each {unit} is stored as 0 from element {kept:,} on."
            yield "dropped-lanes", headline, past(index, kept)


def _narrowed(dtype: torch.dtype) -> Iterator[tuple[str, str, Explains]]:
    def cut(x: Tensor | float) -> Tensor:
        return torch.as_tensor(x).to(dtype).double()

    quotients: list[tuple[str, Callable[[Side], Tensor]]] = [
        ("Each value", lambda s: cut(s.exact)),
        ("Each value", lambda s: cut(s.given) / s.scale),
        ("The scale", lambda s: s.given / cut(s.scale)),
        ("The scale's reciprocal", lambda s: s.given * cut(1 / s.scale)),
        ("The scale, like each quotient,", lambda s: cut(s.given / cut(s.scale))),
        ("The scale's reciprocal, like each product,", lambda s: cut(s.given * cut(1 / s.scale))),
    ]
    for what, quotient in quotients:
        headline = f"{what} is rounded to {dtype_name(dtype)} on the way to the cache."
        yield "narrow-arithmetic", headline, lambda s, of=quotient: s.holds(of(s))  # type: ignore[misc]


def _unclamped(side: Side) -> Tensor:
    """Beyond the range anything goes, but values just short of the limit are another clamp."""
    low, high = limits(side.dtype)
    beyond = (side.exact < low) | (side.exact > high)
    short = side.stored / side.exact.clamp(low, high)
    other_clamp = side.wrong and bool((short[beyond] > 0.9).all() & (short[beyond] <= 1).all())
    return side.holds(side.exact) | (beyond & (not other_clamp))


def _clamped(most: float) -> Explains:
    return lambda side: side.holds(side.exact.clamp(-most, most))


def _flushed(side: Side) -> Tensor:
    subnormal = side.exact.abs() < torch.finfo(side.dtype).smallest_normal
    lost = subnormal & (side.stored == 0)
    right = side.holds(side.exact)
    return (right | lost) & bool((lost & ~right).any() or not side.wrong)


def _down(x: Tensor, dtype: torch.dtype) -> Tensor:
    """The greatest value of an 8-bit or 16-bit dtype that does not exceed x."""
    if dtype.itemsize > 2:
        return x
    patterns = torch.arange(2 ** (8 * dtype.itemsize)).to(bits(torch.empty(0, dtype=dtype)).dtype)
    codes = patterns.view(dtype).double()
    codes = codes[codes.isfinite()].unique()
    return codes[(torch.searchsorted(codes, x.contiguous(), right=True) - 1).clamp(min=0)]


def _toward_zero(x: Tensor, dtype: torch.dtype) -> Tensor:
    below = -_down(-x, dtype) if dtype.is_floating_point else x.ceil().clamp(min=limits(dtype)[0])
    return torch.where(x < 0, below, _down(x, dtype))


def _misplaced(diagnosis: Diagnosis) -> Explanation | None:
    """Write values that all differ, and look for a row of the pool that holds another's."""
    op = diagnosis.op
    assert isinstance(op, PagedOp)
    write: Write | None = diagnosis.build(diagnosis.case.but(probe="normal"))
    if not write or write.case.huge or not (launch := diagnosis.launch(write)):
        return None

    def codes(tensors: Mapping[str, Tensor]) -> list[Tensor]:
        both = sides(op.layout, write.case, write.placement.num_pages, tensors)
        return [bits(view).clone() for side in both for view in side.parts[:1]]

    before = codes(launch.memory.tensors)
    if not (after := diagnosis.peek(launch)):
        return None
    both = zip("KV", (write.key, write.value), write.case.formats, strict=True)
    for (name, given, stored), old, new in zip(both, before, codes(after), strict=False):
        rows = viewed(stored.encode(stored.rounded(given.double() / stored.scale))[0], old.dtype)
        old, pool = (x.cpu().flatten(3).flatten(0, 1) for x in (old, bits(new)))
        right = old.index_put((write.slots[write.slots >= 0],), rows[write.slots >= 0])
        for slot, head in (~_alike(pool, old) & ~_alike(pool, right)).nonzero()[:8].tolist():
            for row, own_head in _alike(rows, pool[slot, head]).nonzero()[:1].tolist():
                own = int(write.slots[row])
                copy = bool(_alike(pool[own, own_head], rows[row, own_head]))
                source = f"{name} of row {row}, head {own_head},"
                return _landing(write, source, own, slot, head, copy and slot not in write.slots)
    return None


def _alike(a: Tensor, b: Tensor) -> Tensor:
    """Whether rows are the same, but for a few ties."""
    return (a == b).float().mean(-1) > 0.9


def _landing(write: Write, source: str, own: int, slot: int, head: int, copy: bool) -> Explanation:
    page_size = write.case.page_size

    def place(slot: int) -> str:
        return f"slot {slot} (page {slot // page_size}, row {slot % page_size})"

    detail = f"{source} landed in {place(slot)}, head {head}"
    if own < 0:
        last = 0 < slot == write.placement.num_pages * page_size - 1  # slot 0 may be a clamp's
        fate = "wraps round to the last slot of the pool" if last else "is not skipped"
        return Explanation("stray-write-padding", f"A slot of -1 {fate}.", (f"{detail}.",))
    details = (f"{detail}; it belongs in {place(own)}.",)
    if copy:
        return Explanation("stray-write", "A token is also written to a slot not its own.", details)
    what = "head" if own == slot else "slot"
    return Explanation("wrong-slot", f"A token is written to the wrong {what}.", details)
