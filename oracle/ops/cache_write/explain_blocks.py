"""Tested hypotheses of a wrong write that finds its own scales."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from oracle.core.explain import Call, Diagnosis, Fit, Hypothesis, agreed, survivors
from oracle.core.op import Explanation, Outputs
from oracle.core.paged.formats.blocks import SCALES, SLACK, BlockScaled, peaks
from oracle.core.paged.formats.by_token import LEAST_SCALE
from oracle.core.paged.formats.int4 import Int4
from oracle.core.violation import Violation
from oracle.ops.cache_write.case import Write
from oracle.ops.cache_write.judge import STORED

_HALVES = (torch.bfloat16, torch.float16)
_TOPS = (4, 6, 7, 8, 15, 16, 127, 128, 224, 240, 255, 256, 448, 57344)


@dataclass(frozen=True)
class Part:
    """The codes or the scales of K or V, after one call."""

    format: BlockScaled
    side: str  # the name of its codes
    name: str
    given: Tensor
    other: Tensor  # the other side's tokens
    outputs: Outputs
    alike: bool

    def complaint(self, given: Tensor, raw: Tensor | None = None) -> Violation | None:
        """Why this part, or `raw` in its place, is not right for a write of `given`."""
        outputs = {**self.outputs, **({} if raw is None else {self.name: raw})}
        try:
            self.format.expectations(self.side, given)[self.name].check(self.name, outputs)
        except Violation as violation:
            return violation
        return None

    @property
    def wrong(self) -> bool:
        return self.complaint(self.given) is not None

    @property
    def blocks(self) -> Tensor:
        return self.format.exact_blocks(self.given)

    @property
    def scales(self) -> Tensor:
        return self.format.scale_element.unpack(self.outputs[self.side + SCALES])

    @property
    def quotients(self) -> Tensor:
        return self.format.quotients(self.blocks, self.scales).flatten(-2)

    def errs(self, how: Callable[[Tensor, Tensor], Tensor]) -> bool:
        """Whether `how(stored, right)` is true of every element that is wrong."""
        if not (violation := self.complaint(self.given)):
            return True
        got, right, _ = violation.evidence["comparison"]
        return bool(how(got, right)[got != right].all())


Test = Callable[[Part], bool]
Mistakes = Iterator[tuple[str, str, Test]]


def wrong_blocks(diagnosis: Diagnosis) -> Explanation | None:
    name, case = diagnosis.violation.evidence.get("result", ""), diagnosis.case
    side, stored = name.removesuffix(SCALES), case.formats[0]
    if not diagnosis.first or side not in STORED or not isinstance(stored, BlockScaled):
        return None
    probes = enumerate((case.probe, "normal", "ties", "patterns"), 1)
    calls = diagnosis.calls(case.but(probe=probe, seed=case.seed + n) for n, probe in probes)
    parts = [_part(call, side, name) for call in calls]
    mistakes = (_codes if name == side else _scales)(parts[0])
    hypotheses = [
        Hypothesis(Explanation(cause, headline), _fit(test)) for cause, headline, test in mistakes
    ]
    return agreed(survivors(hypotheses, parts))


def _fit(test: Test) -> Callable[[Part], Fit]:
    return lambda part: Fit.CLOSELY if test(part) else Fit.NO


def _part(call: Call, side: str, name: str) -> Part:
    write: Write = call.inputs
    index, tokens = STORED.index(side), [x[write.slots >= 0] for x in (write.key, write.value)]
    stored = write.case.formats[index]
    assert isinstance(stored, BlockScaled)
    return Part(stored, side, name, tokens[index], tokens[1 - index], call.outputs, call.alike)


def _right_for(change: Callable[[Part], Tensor]) -> Test:
    """The part is what a write of these other tokens would store."""

    def test(part: Part) -> bool:
        given = change(part)
        return given.shape == part.given.shape and not part.complaint(given.float())

    return test


def _scales(first: Part) -> Mistakes:
    stored, cause = first.format, "wrong-maximum"
    headline = "The scale follows max x, not max |x|."
    yield cause, headline, _right_for(lambda x: x.given.clamp(min=0))
    for axis, what in ((1, "all heads of a token"), (2, "a whole head"), (0, "several tokens")):
        yield cause, f"One scale is found for {what}.", _shared(axis)
    size = first.blocks.shape[-1]
    for kept in dict.fromkeys([*(2**n for n in range(1, (size - 1).bit_length())), size - 1]):
        yield cause, f"The scale follows only the first {kept} of {size} lanes.", _first(kept, size)
    for top in set(_TOPS) - {stored.code.top}:
        headline = f"The scale is for a largest code of {top}, not {stored.code.top:g}."
        yield "wrong-code-range", headline, _times(stored.code.top / top)
    cause = "misordered-scales"
    yield cause, "K and V are given each other's scales.", _right_for(lambda x: x.other)
    headline = "The scale's reciprocal is stored."
    yield cause, headline, lambda x: x.errs(lambda got, right: (got * right - 1).abs() < 2**-10)
    yield from _outer_scale(first)
    yield from _rounded_scales(first)


def _outer_scale(first: Part) -> Mistakes:
    letter = "kv"[STORED.index(first.side)]
    ignored = _right_for(lambda x: x.given.double() * x.format.scale)
    yield f"ignored-{letter}-scale", f"{letter}_scale is ignored in {first.name}.", ignored
    multiplied = _right_for(lambda x: x.given.double() * x.format.scale**2)
    yield "misordered-scales", f"{letter}_scale multiplies where it should divide.", multiplied


def _rounded_scales(first: Part) -> Mistakes:
    def unfloored(x: Part) -> bool:
        return x.errs(lambda got, right: (got < right) & (right < 1.001 * LEAST_SCALE) & (got >= 0))

    def one_sided(x: Part) -> bool:
        return x.errs(lambda *_: x.blocks.amin(-1) * x.blocks.amax(-1) > 0)

    def down(x: Part) -> bool:
        exact = peaks(x.blocks) / x.format.code.top
        return x.errs(lambda got, _: (got < exact) & ((2 * got >= exact) | (got == 0)))

    def narrow(x: Part) -> bool:
        short = any((x.scales.to(dtype) == x.scales).all() for dtype in _HALVES)
        return short and x.errs(lambda got, right: (got - right).abs() < 2**-7 * right + 2**-24)

    def unclamped(x: Part) -> bool:
        return x.errs(lambda got, right: got.isnan() & (right == x.format.scale_element.top))

    yield "missing-floor", "A small row's scale is not kept at 1e-6 or more.", unfloored
    if isinstance(first.format, Int4):
        yield "wrong-maximum", "The range of a row of one sign is not widened to hold 0.", one_sided
    elif first.format.scale_element.top < 2**127 or vars(first.format).get("powers_of_two"):
        yield "truncation", "Scales are rounded down.", down
        yield "missing-saturation", "A scale beyond its dtype's range is not clamped.", unclamped
    else:
        yield "narrow-arithmetic", "Scales are rounded to 16 bits.", narrow


def _shared(axis: int) -> Test:
    return _right_for(lambda x: x.given.abs().amax(axis, keepdim=True).expand(x.given.shape))


def _first(kept: int, size: int) -> Test:
    return _right_for(lambda x: x.given * (torch.arange(x.given.shape[2]) % size < kept))


def _times(factor: float) -> Test:
    return _right_for(lambda x: x.given.double() * factor)


def _codes(first: Part) -> Mistakes:
    code = first.format.code
    table = code.unpack(torch.arange(256, dtype=torch.uint8))
    table = table[table.isfinite()].unique().double()

    def beside(x: Part, up: Callable[[Tensor], Tensor | bool]) -> bool:
        exact = x.quotients.contiguous()
        index = torch.searchsorted(table, exact) - 1 + up(exact)
        return x.errs(lambda got, _: got == table[index.clamp(0, len(table) - 1)])

    def unrounded(x: Part) -> bool:
        exact = (x.blocks * code.top / peaks(x.blocks)[..., None]).flatten(-2)
        ends = [code.nearest(exact * (1 + side * SLACK)) for side in (-1, 1)]
        return x.errs(lambda got, _: (got == ends[0]) | (got == ends[1]) | exact.isnan())

    def unclamped(x: Part) -> bool:
        return x.errs(lambda got, right: (x.quotients.abs() > code.top) & ~(got / right > 0.6))

    headline = "Values are rounded {}, not to the nearest."
    yield "truncation", headline.format("toward zero"), lambda x: beside(x, lambda q: q < 0)
    yield "truncation", headline.format("down"), lambda x: beside(x, lambda _: False)
    yield "unrounded-scale", "Codes are found under the scale before it is rounded.", unrounded
    yield "missing-saturation", "Values beyond the largest code are not clamped to it.", unclamped
    yield from _outer_scale(first)
    if code.top < 16:
        headline = "The two codes of each byte are swapped: the even lane belongs in the low bits."
        yield "misordered-nibbles", headline, _swapped


def _swapped(part: Part) -> bool:
    raw = part.outputs[part.name]
    return not part.complaint(part.given, raw >> 4 | raw << 4)
