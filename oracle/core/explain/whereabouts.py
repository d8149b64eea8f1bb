"""Where the wrong elements of a result lie, in words that further calls have confirmed."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from oracle.core.explain.diagnosis import Call
from oracle.core.explain.tensors import nouns
from oracle.core.explain.words import numbered
from oracle.core.op import Op
from oracle.core.violation import Violation

Rule = Callable[[Tensor, Tensor], Tensor]  # from indices and their axis's length: which are meant
_TILES = (256, 128, 64, 32, 16, 8, 4)


class Axis(NamedTuple):
    """Of each position along it: its index, the length that it counts in, whether it is wrong."""

    place: Tensor
    length: Tensor
    hit: Tensor


def wrong_of(call: Call) -> Tensor:
    """Which elements of the call's wrong result are wrong, in that result's shape."""
    assert call.violation
    name, wrong = (call.violation.evidence[key] for key in ("result", "wrong"))
    got = call.outputs.get(name, wrong)
    return wrong.reshape(got.shape) if wrong.numel() == got.numel() else wrong


def places(op: Op, calls: Sequence[Call]) -> dict[str, str]:
    """A phrase for each axis that has a pattern, by its noun. The calls are wrong in one result."""
    axes = [_axes(op, call) for call in calls]
    found = {}
    for noun in axes[0]:
        seen = [(x[noun], call.alike) for x, call in zip(axes, calls, strict=True) if noun in x]
        alike = [axis for axis, same in seen if same and len(axis.hit) == len(seen[0][0].hit)]
        if phrase := _pattern(noun, alike, [axis for axis, same in seen if not same]):
            found[noun] = phrase
    if "token of each sequence" in found or "sequence" in found:
        found.pop(next(iter(axes[0])), None)
    return found


def in_words(op: Op, calls: Sequence[Call]) -> str | None:
    """None if there is no more to say than the first wrong element does."""
    assert calls[0].violation
    name, where = calls[0].violation.evidence["result"], places(op, calls).values()
    facts = [f"lie in {', and in '.join(where)}"] if where else []
    facts += [f"are all {value}"] if (value := common_value(calls)) else []
    said = [f"The wrong elements of {name} {', and '.join(facts)}."] if facts else []
    if right := [x for x in calls[0].outputs if x != name and _is_right(op, x, calls)]:
        said.append(f"Where {name} is wrong, nothing is wrong in {' or '.join(right)}.")
    return " ".join(said) or None


def _is_right(op: Op, name: str, calls: Sequence[Call]) -> bool:
    try:
        for call in calls:
            op.expectations(call.inputs)[name].check(name, call.outputs)
    except (KeyError, Violation):
        return False
    return True


def common_value(calls: Sequence[Call]) -> str | None:
    """What every wrong element is, if that is one of the values that tell something."""
    compared = [x.violation.evidence for x in calls if x.violation]
    if not all("comparison" in each for each in compared):
        return None
    got = torch.cat([each["comparison"].got.double()[each["wrong"]] for each in compared])
    kinds = {"0": got == 0, "NaN": got.isnan(), "infinite": got.isinf()}
    return next((word for word, holds in kinds.items() if len(got) > 1 and holds.all()), None)


def _axes(op: Op, call: Call) -> dict[str, Axis]:
    assert call.violation
    wrong, name = wrong_of(call), call.violation.evidence["result"]
    dims = next((each.axes for each in op.results(call.inputs) if each.name == name), ())
    found = {}
    for axis, noun in enumerate(nouns(dims, wrong.dim())):
        size = wrong.shape[axis]
        hit = wrong.movedim(axis, 0).reshape(size, -1).any(1)
        found[noun] = Axis(torch.arange(size), torch.tensor(size), hit)
    lengths = torch.tensor(vars(call.inputs.case).get("query_lens") or [0])
    if found and name in ("out", "lse") and 0 < lengths.sum() <= len(wrong):
        sequence = torch.repeat_interleave(lengths)
        hit, live = next(iter(found.values())).hit[: len(sequence)], torch.tensor(len(lengths))
        whole = torch.zeros(len(lengths)).index_add(0, sequence, hit.float()) > 0
        found["sequence"] = Axis(lengths.nonzero()[:, 0], live, whole[lengths > 0])
        inside = torch.arange(len(sequence)) - (lengths.cumsum(0) - lengths)[sequence]
        among = whole[sequence]
        found["token of each sequence"] = Axis(inside[among], lengths[sequence][among], hit[among])
    return found


def _pattern(noun: str, alike: Sequence[Axis], others: Sequence[Axis]) -> str | None:
    """The rule that marks just the wrong places of the case, and does best on other sizes."""
    index, length, _ = alike[0]
    hit = torch.stack([each.hit for each in alike]).any(0)
    if hit.all() or not hit.any():
        return None

    def marks(rule: Rule, axis: Axis) -> Tensor:
        return rule(axis.place, axis.length)

    rules = _rules(noun, int(index[hit].min()), int(index[hit].max()), int(length.max()))
    tight = [(words, rule) for words, rule in rules if torch.equal(marks(rule, alike[0]), hit)]
    general = [
        each for each in tight if not any((x.hit & ~marks(each[1], x)).any() for x in others)
    ]
    if general and others:
        return min(general, key=lambda each: sum(int(marks(each[1], x).sum()) for x in others))[0]
    if len(alike) > 1 and all(torch.equal(each.hit, hit) for each in alike):
        chosen = torch.zeros(int(length.max()), dtype=torch.bool).index_fill(0, index[hit], True)
        words = tight[0][0] if tight else numbered(noun.split(" of ")[0], chosen)
        return f"{words} of this case" if others else words
    return None


def _rules(noun: str, first: int, last: int, length: int) -> Iterator[tuple[str, Rule]]:
    """Where several do as well, the first is printed."""
    head, of, rest = noun.partition(" of ")
    many, tail = f"{head}s{of}{rest}", length - first
    onward: tuple[str, Rule] = f"{many} from {first:,} on", lambda i, n: i >= first
    if first > 2 and first.bit_count() == 1:
        yield onward
    yield f"the last {noun if tail == 1 else f'{tail:,} {many}'}", lambda i, n: i >= n - tail
    yield onward
    yield f"the first {f'{last + 1:,} {many}' if last else noun}", lambda i, n: i <= last
    yield f"{head} {first:,}{of}{rest}", lambda i, n: i == first
    yield f"the second half of the {many}", lambda i, n: i >= n // 2
    yield f"the first half of the {many}", lambda i, n: i < n // 2
    yield f"every second {noun} from {first:,} on", lambda i, n: (i % 2 == first % 2) & (i >= first)
    for tile in _TILES:
        yield from _tile_rules(noun, many, first, tile)


def _tile_rules(noun: str, many: str, first: int, tile: int) -> Iterator[tuple[str, Rule]]:
    start = first % tile
    yield f"the {many} past the last whole {tile}", lambda i, n: i >= n // tile * tile
    yield (
        f"every {tile}th {noun} from {first:,} on".replace("32th", "32nd"),
        lambda i, n: (i % tile == start) & (i >= first),
    )
    yield f"{many} from {start} on in each {tile}", lambda i, n: i % tile >= start
