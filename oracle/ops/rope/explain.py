"""Why a rotation is wrong, whether it stands alone or is fused with a norm or a write."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import permutations
from operator import add, itemgetter

import torch
from torch import Tensor

from oracle.core.explain import Call, Diagnosis, Fit, Hypothesis, agreed, fit_within, survivors
from oracle.core.op import Explanation
from oracle.ops.explain.norms import in_k_alone
from oracle.ops.rope.case import RopeCase, Rotary, Rotation
from oracle.ops.rope.images import in_proportion
from oracle.reference.rotary import SECTION_STYLES

Change = Callable[[Rotation], Rotation]  # the inputs of a write have the same fields
Turn = Callable[[Tensor, Tensor, Tensor, Tensor], tuple[Tensor, Tensor]]
Lanes = Callable[[Tensor, int], tuple[Tensor, Tensor]]  # of these pairs, in a head of this size
_AXES = ("time", "height", "width")
_TURNS: dict[tuple[str, str], Turn] = {
    ("overwritten-lane", "A pair's second lane is computed from its new first."): (
        lambda a, b, cos, sin: (a * cos - b * sin, b * cos + (a * cos - b * sin) * sin)
    ),
    ("overwritten-lane", "A pair's first lane is computed from its new second."): (
        lambda a, b, cos, sin: (a * cos - (b * cos + a * sin) * sin, b * cos + a * sin)
    ),
    ("misordered-sin", "The sine is added in both lanes of a pair."): (
        lambda a, b, cos, sin: (a * cos + b * sin, b * cos + a * sin)
    ),
    ("misordered-sin", "The sine is subtracted in both lanes of a pair."): (
        lambda a, b, cos, sin: (a * cos - b * sin, b * cos - a * sin)
    ),
}
_WRONG_LANES: dict[str, Lanes] = {
    "Lane i is paired with lane i + head / 2, and not with lane i + rotary_size / 2.": (
        lambda pair, head: (pair, pair + head // 2)
    ),
    "The last lanes of a head turn, and not the first.": (
        lambda pair, head: (pair + head - 2 * len(pair), pair + head - len(pair))
    ),
}


def overread(diagnosis: Diagnosis) -> Explanation | None:
    """A load leaves the table, and the same case is right in a longer one."""
    access, case = diagnosis.violation.evidence.get("access"), diagnosis.case
    if (
        access
        and access.buffer == "cos_sin"
        and diagnosis.passes(case.but(spare_rows=case.head_size))
    ):
        headline = "Loads run past their row of cos_sin, and from the last rows they leave it."
        return Explanation("out-of-bounds-load-cos-sin", headline)
    return None


def wrong_rotation(diagnosis: Diagnosis, longer: Rotary) -> Explanation | None:
    """`longer` is the failing case with several tokens."""
    if not diagnosis.first or diagnosis.violation.evidence["result"] not in ("q", "k"):
        return None
    case = diagnosis.case
    varied = longer.but(max_position=40, spare_rows=20, order="random", exponents=(0, 0))
    # Position 0 does not turn, so many hypotheses fit a small case: they must foresee this one too.
    others = [varied.but(interleaved=not case.interleaved)]
    if vars(case).get("sections"):  # styles differ most where the sections are far from thirds
        others.append(varied.but(sections=in_proportion((1, 2, 6), case.rotary_size // 2)))
    calls = diagnosis.calls([varied], others)
    only_k = diagnosis.violation.evidence["result"] == "k"
    return _wrapped(diagnosis) or in_k_alone(
        agreed(survivors(_hypotheses(diagnosis, but=["q"] * only_k), calls))
        or agreed(survivors(_misturned(diagnosis), calls))
        or _on_other_axes(diagnosis, calls, but=["q"] * only_k),
        calls,
    )


def _on_other_axes(
    diagnosis: Diagnosis, calls: Sequence[Call], but: Sequence[str]
) -> Explanation | None:
    """Each pair's axis is read off the results, and one map must then account for all of them."""
    right, name = vars(diagnosis.inputs).get("axis_map"), diagnosis.violation.evidence["result"]
    if right is None:
        return None
    calls = [x for x in calls if x.inputs.axis_map is not None and x.inputs.axis_map.equal(right)]
    pair = torch.arange(len(right))

    def errors(call: Call, axis: int) -> Tensor:
        got, inputs = call.outputs[name], replace(call.inputs, axis_map=right * 0 + axis)
        turned = diagnosis.op.expectations(inputs)[name].estimate(got.dtype)
        assert turned
        by_lane = (got.double() - turned.values).abs().nan_to_num(0, 0).sum((0, 1))
        lanes = _lanes(pair, inputs.case.interleaved)
        return by_lane[lanes[0]] + by_lane[lanes[1]]

    by_axis = torch.stack([sum((errors(x, axis) for x in calls), pair * 0.0) for axis in range(3)])
    found = by_axis.argmin(0).where(by_axis.amin(0) < by_axis[right, pair], right).to(right.dtype)
    if not (moved := (found != right).nonzero().flatten().tolist()):
        return None
    first = moved[0]
    detail = (
        f"{len(moved)} of the {len(right)} do. Pair {first} turns by {_AXES[found[first]]},"
        f" and should turn by {_AXES[right[first]]}."
    )
    words = Explanation("wrong-sections", "Some pairs turn by another axis's position.", (detail,))
    hypothesis = diagnosis.changed(words, lambda inputs: replace(inputs, axis_map=found), but)
    return agreed(survivors([hypothesis], calls))


def _misturned(diagnosis: Diagnosis) -> Iterator[Hypothesis[Call]]:
    """A pair has another formula, or other lanes. The right result gives away its angle."""
    name = diagnosis.violation.evidence["result"]

    def fit(formula: Turn, other_lanes: Lanes | None, call: Call) -> Fit:
        case, got = call.inputs.case, call.outputs[name].double()
        right = diagnosis.op.expectations(call.inputs)[name].estimate(call.outputs[name].dtype)
        if not right or right.bounds is None:
            return Fit.NO
        pair = torch.arange(case.rotary_size // 2)
        lanes = _lanes(pair, case.interleaved)
        given = getattr(call.inputs, name).double()
        old, new = (
            torch.complex(*(x.double()[..., each] for each in lanes)) for x in (given, right.values)
        )
        turn, changed = (new / old).nan_to_num(0), right.values.double().clone()
        if other_lanes and not case.interleaved:
            lanes, changed = other_lanes(pair, case.head_size), given.clone()
        pairs = formula(given[..., lanes[0]], given[..., lanes[1]], turn.real, turn.imag)
        changed[..., lanes[0]], changed[..., lanes[1]] = pairs
        return fit_within(got, changed, right.values, right.bounds.amax(-1, keepdim=True) * 2)

    for (cause, headline), formula in _TURNS.items():
        yield Hypothesis(Explanation(cause, headline), partial(fit, formula, None))
    for headline, lanes in _WRONG_LANES.items():
        yield Hypothesis(Explanation("misordered-pairs", headline), partial(fit, _turned, lanes))


def _lanes(pair: Tensor, interleaved: bool) -> tuple[Tensor, Tensor]:
    return (2 * pair, 2 * pair + 1) if interleaved else (pair, pair + len(pair))


def _turned(a: Tensor, b: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    return a * cos - b * sin, b * cos + a * sin


def _hypotheses(diagnosis: Diagnosis, but: Sequence[str]) -> Iterator[Hypothesis[Call]]:
    def hypothesis(cause: str, headline: str, change: Change) -> Hypothesis[Call]:
        return diagnosis.changed(Explanation(cause, headline), change, but)

    if diagnosis.case.interleaved:
        headline = "Lane i is paired with lane i + rotary_size / 2, although `interleaved` is true."
        yield hypothesis("ignored-interleaved", headline, _styled(False))
    else:
        cause = (
            "ignored-interleaved"
            if diagnosis.op.kernel.names("interleaved")
            else "misordered-pairs"
        )
        headline = "Lane 2i is paired with lane 2i + 1, although `interleaved` is not true."
        yield hypothesis(cause, headline, _styled(True))
    backwards = _tabled(lambda cos, sin: (cos, -sin))
    yield hypothesis("misordered-sin", "The pairs turn in the wrong direction.", backwards)
    swapped = _tabled(lambda cos, sin: (sin, cos))
    yield hypothesis("misordered-cos-sin", "The cosines and the sines are swapped.", swapped)
    counted = _placed(lambda positions: _steps(positions).expand_as(positions))
    yield hypothesis("ignored-positions", "Token t turns as if it were at position t.", counted)
    run = _placed(lambda positions: positions[..., :1] + _steps(positions))
    yield hypothesis("ignored-positions", "The positions are taken to be consecutive.", run)
    earlier = _placed(lambda positions: positions - 1)
    yield hypothesis("wrong-position", "Each token turns as the position before it.", earlier)
    later = _placed(lambda positions: positions + 1)
    yield hypothesis("wrong-position", "Each token turns as the position after it.", later)
    if isinstance(diagnosis.case, RopeCase) and diagnosis.case.sections:
        yield from (hypothesis(*each) for each in _of_three_axes(diagnosis.case))


def _of_three_axes(case: RopeCase) -> Iterator[tuple[str, str, Change]]:
    for axis, name in enumerate(_AXES):
        headline = f"Every pair turns by the position in {name}."
        yield "ignored-sections", headline, _placed(itemgetter([axis] * 3))
    for order in list(permutations(range(3)))[1:]:
        names = ", ".join(_AXES[axis] for axis in order)
        headline = f"The rows of positions are read as {names}."
        yield "misordered-axes", headline, _placed(itemgetter(list(order)))
    for style in SECTION_STYLES:
        if style != case.section_style or case.shuffled:
            headline = f'The pairs take their axes in the style "{style}".'
            yield "wrong-section-style", headline, _sectioned(style, (0, 0, 0))
    for steps in permutations((1, -1, 0)) if not case.shuffled else ():
        giver, taker = (_AXES[steps.index(step)] for step in (-1, 1))
        headline = f"The section of {taker} is one pair too long, and that of {giver} too short."
        yield "wrong-sections", headline, _sectioned(case.section_style, steps)


def _sectioned(style: str, steps: Sequence[int]) -> Change:
    def change(inputs: Rotation) -> Rotation:
        sections = tuple(map(add, inputs.case.sections or (), steps))
        case = inputs.case.but(sections=sections, section_style=style, shuffled=False)
        return replace(inputs, axis_map=case.axis_map()) if case.sections_fit else inputs

    return change


def _steps(positions: Tensor) -> Tensor:
    return torch.arange(positions.shape[-1])


def _styled(interleaved: bool) -> Change:
    return lambda inputs: replace(inputs, case=inputs.case.but(interleaved=interleaved))


def _tabled(change: Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]) -> Change:
    def changed(inputs: Rotation) -> Rotation:
        rows = torch.cat(change(*inputs.table.rows.chunk(2, 1)), 1)
        return replace(inputs, table=replace(inputs.table, rows=rows))

    return changed


def _placed(change: Callable[[Tensor], Tensor]) -> Change:
    return lambda x: replace(x, positions=change(x.positions).clamp(0, x.table.length - 1))


def _wrapped(diagnosis: Diagnosis) -> Explanation | None:
    """Positions pass up to a limit of an integer type, and fail from there on."""
    case = diagnosis.case.but(order="same")
    for power in (15, 16):
        limit = 2**power
        if case.max_position < limit or not diagnosis.passes(case.but(max_position=limit - 1)):
            return None
        beyond = (case.but(max_position=limit + n) for n in (0, 1, limit // 3))
        if all(diagnosis.passes(each) is False for each in beyond):
            detail = f"The same tokens pass at position {limit - 1:,}, and fail from there on."
            headline = f"An index overflows where the position reaches 2^{power}."
            return Explanation("wrapped-offset", headline, (detail,))
    return None
