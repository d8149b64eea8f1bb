"""The sliding window: a query sees the last `size` keys, its own among them."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from random import Random

from torch import Tensor

from oracle.core.case import require_range
from oracle.core.op import Condition, Config
from oracle.core.paged.case import P, PagedCase
from oracle.core.paged.forms import number
from oracle.core.sizes import edgy, fewer
from oracle.ops.attention.masks.mask import HIDDEN_FILLS, Mask, Position, Rule, Viewpoint, units
from oracle.reference.dense import visible_keys


@dataclass(frozen=True)
class Window(Mask):
    size: int | None

    name = "window"

    def sees(self, position: Tensor, key: Tensor) -> Tensor | bool:
        return not self.size or visible_keys(position - key, causal=False, window=self.size)

    def oldest(self, position: Position) -> Position:
        return position + 1 - self.size if self.size else 0 * position

    def read(self, case: P, given: Mapping[str, object]) -> P:
        return case.but(window=int(number(given, "window"))) if "window" in given else case

    def validate(self, case: PagedCase) -> None:
        if self.size is not None:
            require_range("window", self.size, 1, 2**31 - 1)

    def draw(self, rng: Random, case: P, config: Config) -> P:
        """Mostly one that hides keys of some sequence, and often begins beside an edge."""
        if not config.get("window"):
            return case
        fill = rng.choice(HIDDEN_FILLS)
        new, total = rng.choice([pair for pair in case.lengths if all(pair)])
        near = rng.choice((total, total - new, total - new + 1, new, case.page_size))
        choices = (
            *(edgy(rng, total, 1, [case.page_size]) for _ in range(5)),
            near + rng.choice((-1, 0, 1)),
            total - case.page_size * rng.randint(1, 3) + rng.choice((-1, 0, 1)),
            rng.choice((1, 1, 2, 3)),
            rng.choice((128, 512, 1024, 4096, 131_072)),
        )
        return case.but(window=max(rng.choice(choices), 1), outside_window=fill)

    def edges(self, position: Tensor) -> list[Tensor]:
        first = self.oldest(position).clamp(min=0)
        return [first, first - 1]

    def steps(self) -> list[int]:
        return [self.size] if self.size else []

    def without(self, case: P) -> P:
        return case.but(window=None)

    def conditions(self, case: P) -> Iterator[Condition[P]]:
        if self.size:
            yield Condition("window", "a window", self.without(case))

    def smaller(self, case: P) -> Iterator[tuple[str, P]]:
        for size in fewer(self.size or 0, 1, [case.page_size]):
            yield "window", case.but(window=size)
            cut = (self.size or 0) - size  # keep the window's edge on the same key
            lengths = [(new, n - cut * (n - cut >= max(new, 1))) for new, n in case.lengths]
            if lengths != case.lengths:
                yield "window", case.but(window=size).with_lengths(lengths)

    def nearby(self, case: P) -> Iterator[tuple[str, P]]:
        sizes = (self.size - 1, self.size + 1) if self.size else ()
        return ((f"window {size}", case.but(window=size)) for size in sizes if size)

    def words(self) -> list[str]:
        return [f"window {self.size}"] if self.size else []

    def varied(self, case: P, step: int) -> P:
        return case.but(window=self.size and self.size + 2 * step)

    def explain(self, query: Viewpoint) -> Iterator[tuple[str, str, Rule]]:
        def begins(first: Callable[[Viewpoint, int], int]) -> Rule:
            """The window begins at another key, which `first` finds from the right one."""
            return lambda x: (
                x.seen_under(Window(None)) & (x.key >= first(x, x.own(Window).oldest(x.position)))
            )

        def rounded(unit: int | None, *, down: bool) -> Rule:
            if down:
                return begins(lambda x, edge: edge - edge % (unit or x.page_size))
            return begins(lambda x, edge: edge + -edge % (unit or x.page_size))

        def from_the_last(unit: int | None) -> Rule:
            def first(x: Viewpoint, edge: int) -> int:
                last = edge + x.keys - 1 - x.position
                return max(edge, last - last % (unit or x.page_size))

            return begins(first)

        if not self.size:
            return
        yield "ignored-window", "The window is ignored.", begins(lambda x, edge: 0)
        yield "extra-key", "The window is one key too wide.", begins(lambda x, edge: edge - 1)
        sentence = "The oldest key of the window is not attended."
        yield "missed-key", sentence, begins(lambda x, edge: edge + 1)
        shared = "Every query has the window of the sequence's {} query.".format
        if not query.never_cached:  # or else the first query's window hides nothing
            yield "extra-key", shared("first"), begins(lambda x, edge: edge + x.past - x.position)
        yield "missed-key", shared("last"), begins(lambda x, edge: edge + x.keys - 1 - x.position)
        for name, unit in units().items():
            sentence = f"The whole {name} in which the window begins is attended."
            yield "extra-key", sentence, rounded(unit, down=True)
        for name, unit in units(512, 1024).items():
            sentence = f"The {name} in which the window begins is not attended."
            yield "missed-key", sentence, rounded(unit, down=False)
        for name, unit in units().items():
            sentence = f"Keys before the {name} in which the last query's window begins are lost."
            yield "missed-key", sentence, from_the_last(unit)
