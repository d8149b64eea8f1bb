"""Smaller batches."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from oracle.core.paged.case import Lengths
from oracle.core.sizes import fewer, sublists

_FEW = 6  # sequences that are shortened one by one


def smaller_batches(
    lengths: list[Lengths], steps: Iterable[int]
) -> Iterator[tuple[str, list[Lengths]]]:
    """Fewer sequences, fewer new tokens and fewer tokens, each under the name of what shrank."""
    steps = list(steps)
    for batch in sublists(lengths):
        yield "sequences", batch
    longest = sorted(range(len(lengths)), key=lambda s: -lengths[s][1])
    if len(lengths) > 1:
        news = sum(new for new, _ in lengths)
        yield "sequences", [(news, max(news, lengths[longest[0]][1]))]
        for most in (1, 2, *steps):
            short = [(min(new, most), min(total, most)) for new, total in lengths]
            for batch in (short, _with(short, longest[0], lengths[longest[0]])):
                if batch != lengths:
                    yield "all sequences", batch
    for s in sorted(longest[:_FEW]):
        new, total = lengths[s]
        for count in fewer(new, 1, steps):
            yield f"new tokens of {s}", _with(lengths, s, (count, total))
        for count in fewer(total, min(new, 1), [*steps, *(new + step for step in (0, *steps))]):
            yield f"tokens of {s}", _with(lengths, s, (min(new, count), count))


def _with(lengths: list[Lengths], s: int, replacement: Lengths) -> list[Lengths]:
    return [*lengths[:s], replacement, *lengths[s + 1 :]]
