"""The bookkeeping of a serving engine: requests, pages and their owners. No tensors."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from random import Random
from typing import NamedTuple

from oracle.core.sizes import counted, fewer
from oracle.declare import UsageError

LAW = "equals dense attention"
ALONE = "last step alone"  # the oracle takes the earlier steps by itself
MAX_REQUESTS = 5
MAX_REJECTED = 3
MAX_STEPS = 10_000
VERBS = ("run", "fork", "swap out", "swap in", "free", "reject")
FORK = "a fork"
SHARING = (FORK, "a copy on write")
OWN_COPY = "a copy by the target's copy_pages"
GOALS = ("a chunked prefill", "a decode", *SHARING, "a swap", "a reused page")
REUSED, COPIED, ROLLBACK = "a reused slot", "a copied slot", "a rollback"  # in a recurrent layer


class Step(NamedTuple):
    """`run` gives each request in `tokens` that many more, and admits those that are new.

    `fork` starts the one request in `tokens` on that many of `request`'s. `reject` takes back that
    many of the last tokens that `request` ran: they were drafts. Others act on `request`.
    """

    verb: str
    request: str = ""
    tokens: Mapping[str, int] = {}


@dataclass
class Work:
    """What a step asks of the pools. Copies come first, and the freed pages are poisoned next."""

    copies: list[tuple[int, int]] = field(default_factory=list)  # from, to
    freed: list[int] = field(default_factory=list)
    events: set[str] = field(default_factory=set)


class Scheduler:
    """Deals pages as engines do: counted references, and the last page freed is the next one used.

    There are pages enough for the most requests at their longest, here and in the swap space.
    """

    def __init__(self, page_size: int, page_seed: int | None) -> None:
        self.page_size = page_size
        self.max_len = min(5 * max(page_size, 8), 2100)
        self.width = self.pages(self.max_len)
        self.num_pages = MAX_REQUESTS * self.width + 2
        order = list(range(self.num_pages))
        if page_seed is not None:
            Random(page_seed).shuffle(order)
        self.null_page = order[0]  # pads the table, and never holds a token
        self.lengths: dict[str, int] = {}
        self.tables: dict[str, list[int]] = {}  # of the requests in the pool
        self.swapped: dict[str, list[int]] = {}  # of those in the swap space
        self.drafts: dict[str, int] = {}  # how many tokens of each request may still be rejected
        self._free, self._free_swap = order[:0:-1], order
        self._owners: Counter[int] = Counter()

    def pages(self, tokens: int) -> int:
        return -(-tokens // self.page_size)

    def allows(self, step: Step) -> bool:
        verb, request, tokens = step
        new = [name for name in tokens if name not in self.lengths]
        if len(self.lengths) + len(new) > MAX_REQUESTS or min(tokens.values(), default=1) < 1:
            return False
        if verb == "run":
            return bool(tokens) and all(
                name not in self.swapped and self.lengths.get(name, 0) + count <= self.max_len
                for name, count in tokens.items()
            )
        if verb == "fork":
            resident = request in self.tables and len(new) == len(tokens) == 1
            return resident and tokens[new[0]] <= self.lengths[request]
        if verb == "reject":
            return list(tokens) == [request] and tokens[request] <= self.drafts.get(request, 0)
        return request in (self.swapped if verb == "swap in" else self.tables) and not tokens

    def apply(self, step: Step) -> Work:
        """Take a step that is allowed."""
        (verb, request, tokens), work = step, Work()
        if verb == "run":
            for name, count in tokens.items():
                self._grow(name, count, work)
        elif verb == "fork":
            ((child, kept),) = tokens.items()
            self.lengths[child], self.tables[child] = kept, self.tables[request][: self.pages(kept)]
            self._owners.update(self.tables[child])
            work.events.add(FORK)
        elif verb == "reject":
            del self.drafts[request]
            self.lengths[request] -= tokens[request]
            table, kept = self.tables[request], self.pages(self.lengths[request])
            self._release(table[kept:], work)
            del table[kept:]
        elif verb == "swap in":
            places = self.swapped.pop(request)
            self.tables[request] = [self._take(work) for _ in places]
            work.copies += zip(places, self.tables[request], strict=True)
            self._free_swap += places
            work.events.add("a swap")
        else:
            table = self.tables.pop(request)
            self.drafts.pop(request, None)
            self._release(table, work)
            if verb == "swap out":
                self.swapped[request] = [self._free_swap.pop() for _ in table]
                work.copies += zip(table, self.swapped[request], strict=True)
            else:
                del self.lengths[request]
        return work

    def _grow(self, name: str, count: int, work: Work) -> None:
        length, table = self.lengths.get(name, 0), self.tables.setdefault(name, [])
        if length % self.page_size and self._owners[shared := table[-1]] > 1:
            table[-1] = self._take(work)
            self._release([shared], work)
            work.copies.append((shared, table[-1]))
            work.events.add("a copy on write")
        table += [self._take(work) for _ in range(self.pages(length + count) - len(table))]
        self.lengths[name] = length + count
        self.drafts[name] = min(count - 1, MAX_REJECTED)
        if length:
            work.events.add("a decode" if count == 1 else "a chunked prefill")

    def _take(self, work: Work) -> int:
        if (page := self._free.pop()) in self._owners:
            work.events.add("a reused page")
        self._owners[page] = 1
        return page

    def _release(self, pages: list[int], work: Work) -> None:
        self._owners.subtract(pages)
        work.freed += (freed := [page for page in pages if not self._owners[page]])
        self._free += freed


def playable(scheduler: Scheduler, steps: Iterable[Step]) -> list[Step]:
    """Take those of the steps that are allowed when their turn comes, and list them."""
    taken = []
    for step in steps:
        if scheduler.allows(step):
            scheduler.apply(step)
            taken.append(step)
    return taken


def to_json(steps: Iterable[Step]) -> list[list[object]]:
    return [[step.verb, step.request, dict(step.tokens)] for step in steps]


def parse_steps(given: object) -> list[Step]:
    """Steps from their JSON."""
    if not isinstance(given, list) or not 0 < len(given) <= MAX_STEPS:
        raise UsageError(f"steps should be a list of 1 to {MAX_STEPS:,} steps")
    for each in given:
        match each:
            case [verb, str(), dict(tokens)] if verb in VERBS and all(
                type(count) is int for count in tokens.values()
            ):
                continue
        raise UsageError(f"{each!r:.60} is not a step: [verb, request, tokens by request]")
    return [Step(*each) for each in given]


def shorter(steps: Sequence[Step], page_size: int) -> Iterator[list[Step]]:
    """Simpler lists of steps, from the boldest on. Some of their steps may not be allowed."""
    for name in dict.fromkeys(name for step in steps for name in step.tokens):
        yield [_without(step, name) for step in steps]
    for cut in dict.fromkeys((len(steps) // 2 or 1, len(steps) // 4 or 1, 1)):
        for start in reversed(range(0, len(steps), cut)):
            yield [*steps[:start], *steps[start + cut :]]
    for index, step in enumerate(steps):
        for name, count in step.tokens.items():
            counts = fewer(count, 1, [page_size])
            near = [n for n in counts if n <= 3 or n >= count - 1 or (n + 1) % page_size < 3]
            others = [step._replace(tokens={**step.tokens, name: n}) for n in near]
            for other in (_without(step, name), *others):
                yield [*steps[:index], other, *steps[index + 1 :]]


def narrated(scheduler: Scheduler, step: Step) -> str:
    """Take the step, and say what it did."""
    (verb, request, tokens), known = step, set(scheduler.lengths)
    work = scheduler.apply(step)
    if verb == "run":
        copied = [f"copy shared page {shared} to {own}" for shared, own in work.copies]
        runs = [
            f"{_growth(name, count, name in known)} ({_pages(scheduler.tables[name])})"
            for name, count in tokens.items()
        ]
        return ", ".join([*copied, *runs])
    if verb == "fork":
        ((child, kept),) = tokens.items()
        shared = f"{counted(kept, 'token')} ({_pages(scheduler.tables[child])})"
        return f"fork {child} from {request}, sharing {shared}"
    if verb == "swap in":
        return f"swap in {request} ({_pages(scheduler.tables[request])})"
    whose = f"{counted(tokens[request], 'draft')} of {request}" if verb == "reject" else request
    return f"{verb} {whose}" + (f", which frees {_pages(work.freed)}" if work.freed else "")


def _without(step: Step, name: str) -> Step:
    return step._replace(tokens={each: n for each, n in step.tokens.items() if each != name})


def _growth(name: str, count: int, known: bool) -> str:
    if not known:
        return f"admit {name} with {counted(count, 'token')}"
    return f"decode {name}" if count == 1 else f"prefill {count} more tokens of {name}"


def _pages(pages: list[int]) -> str:
    shown = pages if len(pages) <= 6 else [*pages[:3], "...", *pages[-2:]]
    return f"page{'s' * (len(pages) > 1)} {' '.join(map(str, shown))}"
