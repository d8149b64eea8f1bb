"""One life of an engine: takes the scheduler's steps with the target's kernels, and judges."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from oracle.core.compare import Score
from oracle.core.formats import bits, torch_dtype
from oracle.core.memory import Memory
from oracle.core.paged.op import CACHES
from oracle.core.paged.placement import Placement, positions
from oracle.core.paged.pool import Pool, cache_garbage, cache_results, storable
from oracle.declare import Unsupported
from oracle.ops.attention.arguments import arguments, joined
from oracle.ops.attention.batch import Batch, Tokens, build
from oracle.ops.attention.case import AttentionCase
from oracle.ops.cache_write.case import Write
from oracle.ops.cache_write.judge import STORED
from oracle.ops.copy_pages.case import Copy, Pages
from oracle.ops.copy_pages.op import COPIED
from oracle.scenarios.serving.deployment import Deployment, Span
from oracle.scenarios.serving.lasting import LastingMemory
from oracle.scenarios.serving.recurrent import Layers, RecurrentLayer
from oracle.scenarios.serving.scheduler import OWN_COPY, Scheduler, Step

SWAPPED = "swapped "  # before the names of the swap space's tensors


class Session:
    """`history` holds each request's K and V, apart from the pool and from every other request."""

    def __init__(self, deployment: Deployment, setup: AttentionCase, layers: Layers) -> None:
        self.deployment = deployment
        self.setup = setup
        self.layers = layers
        self._recurrent = [RecurrentLayer(*each) for each in layers.values()]
        self.scheduler = Scheduler(setup.page_size, setup.page_seed)
        self.steps: list[Step] = []
        self.history: dict[str, tuple[Tensor, Tensor]] = {}
        self.score = Score()
        runner, layout = deployment.attention.caller.runner, deployment.attends.layout
        empty = Placement(torch.empty(0, 0), setup.page_size, self.scheduler.num_pages)
        self.memory = LastingMemory(runner.device, runner.kept)
        for prefix in (SWAPPED, ""):
            self.memory.begin(setup.views)
            self.pool = Pool(self.memory, layout, setup, empty)
            self.memory.keep(prefix)
        one, two = (cache_results(layout, setup, pages) for pages in (1, 2))
        self._page_axes = {
            x.name: _differing(x.shape, y.shape) for x, y in zip(one, two, strict=True)
        }

    def take(self, step: Step, rehearsed: bool = False) -> set[str]:
        """Take a step, and say what it reached. A `rehearsed` one is done without any kernel."""
        verb, request, tokens = step
        if verb == "fork" and "no_prefix" in self.deployment.waived:
            raise Unsupported("the steps share a prefix, and a kernel assumes no_prefix")
        self.steps.append(step)
        self.score = Score()
        work = self.scheduler.apply(step)
        for name in self._page_axes if work.copies else ():
            source, target = (SWAPPED * (verb == way) + name for way in ("swap in", "swap out"))
            work.events |= self._copy(source, target, torch.tensor(work.copies), rehearsed)
        self._poison(work.freed)
        lengths = self.scheduler.lengths
        spans = [(name, 1, lengths[name]) for name in self.scheduler.tables]
        if verb == "run":
            spans = [(name, new, lengths[name]) for name, new in tokens.items()]
            self._write(spans, rehearsed)
        elif verb in ("fork", "reject"):
            (name,), (k, v) = tokens, self.history[request]
            self.history[name] = k[: lengths[name]], v[: lengths[name]]
        elif verb == "free":
            del self.history[request]
        if spans and not rehearsed:
            self._attend(spans)
        for layer in self._recurrent:
            work.events |= layer.take(step, len(self.steps), lengths, rehearsed)
            self.score |= Score(layer.share)
        return work.events

    def _write(self, spans: list[Span], rehearsed: bool) -> None:
        """Append new tokens: in one call or, if the kernel takes no chunks, a token at a time."""
        deployment, longest = self.deployment, max(new for _, new, _ in spans)
        if refusal := deployment.writes.refusal(deployment.write_case(self._case(spans))):
            if longest == 1:
                raise Unsupported(f"{deployment.write.name}: {refusal}")
            for left in reversed(range(longest)):
                self._write([(r, 1, n - left) for r, new, n in spans if new > left], rehearsed)
            return
        write = self._new_tokens(spans)
        if rehearsed:
            pairs = ((write.key, self.setup.k_scale), (write.value, self.setup.v_scale))
            self.pool.store(write.slots, *storable(self.setup, *(x.double() / y for x, y in pairs)))
        else:
            with deployment.write.blamed(len(self.steps), spans):
                self.memory.call(
                    deployment.write.caller, write, lambda: self._write_arguments(write)
                )
        k, v = (side.read(write.slots) for side in self.pool.sides)
        counts = [new for _, new, _ in spans]
        for (name, _, _), new_k, new_v in zip(spans, k.split(counts), v.split(counts), strict=True):
            old_k, old_v = self.history.get(name, (k[:0], v[:0]))
            self.history[name] = joined([old_k, new_k]), joined([old_v, new_v])

    def _new_tokens(self, spans: list[Span]) -> Write:
        case, placement = self.deployment.write_case(self._case(spans)), self._placement(spans)
        fresh, dtype = self._fresh(spans), torch_dtype(case.dtype)
        key = (torch.cat([each.k.double() for each in fresh]) * case.k_scale).to(dtype)
        value = (torch.cat([each.v.double() for each in fresh]) * case.v_scale).to(dtype)
        slots = placement.slots(case.past_lens, case.seq_lens)
        sequence, position = positions(case.past_lens, case.seq_lens)
        none = torch.empty(2, 0, *key.shape[1:], dtype=case.formats[0].value_dtype)
        return Write(case, key, value, slots, sequence, position, placement, slots[:0], none)

    def _write_arguments(self, write: Write) -> Mapping[str, object]:
        op = self.deployment.writes
        self.pool.writable(STORED, write.slots)
        if "scratch_page_tail" in op.waived:
            self.pool.spare_tails(write.case, write.placement)
        return op.pack(write, Memory(torch.device("cpu"), {}))  # the pool that it makes is unused

    def _attend(self, spans: list[Span]) -> None:
        """From the new tokens or, if the kernel does not take that, from the last one or all."""
        part, op = self.deployment.attention, self.deployment.attends
        last, whole = [(r, 1, n) for r, _, n in spans], [(r, n, n) for r, _, n in spans]
        forms = [spans, last, whole]
        if op.kernel.names("num_decodes"):
            forms = [sorted(each, key=lambda span: span[1] != 1) for each in forms]
        taken = next((each for each in forms if not op.refusal(self._case(each))), None)
        if taken is None:
            raise Unsupported(f"{part.name}: {op.refusal(self._case(forms[0]))}")
        pairs = zip(taken, self._fresh(taken), strict=True)
        sequences = [Tokens(fresh.q, *self.history[name]) for (name, _, _), fresh in pairs]
        batch = Batch(self._case(taken), sequences, self._placement(taken))
        with part.blamed(len(self.steps), taken):
            _, self.score = self.memory.call(
                part.caller, batch, lambda: arguments(batch, op.waived)
            )

    def _copy(self, source: str, target: str, pairs: Tensor, rehearsed: bool) -> set[str]:
        """Copy pages of one tensor: a cache's with the target's kernel, if that takes the case."""
        part, count = self.deployment.copy, self.scheduler.num_pages
        case = self.deployment.copy_case(self.setup, source, target, len(pairs))
        self.memory.begin({})
        old, new = (self.memory.tensors[name] for name in (source, target))
        axis = self._page_axes[name := source.removeprefix(SWAPPED)]
        old_pages, new_pages = (x.unflatten(axis, (count, -1)).movedim(axis, 0) for x in (old, new))
        if rehearsed or not part or name not in CACHES or part.caller.op.refusal(case):
            bits(new_pages)[pairs[:, 1]] = bits(old_pages)[pairs[:, 0]]
            return set()

        def pack() -> Mapping[str, object]:
            self.memory.alias("source", source)
            self.memory.alias("target", target)
            self.memory.writable(COPIED, new_pages, pairs[:, 1].to(new.device))
            return {"pairs": pairs, "page_size": case.page_size}

        contents = bits(old_pages).to("cpu", copy=True)
        pages = Pages(tuple(old.shape), count, False, torch.arange(count), contents)
        with part.blamed(len(self.steps)):
            self.memory.call(part.caller, Copy(case, pages, pages, pairs), pack)
        return {OWN_COPY}

    def _poison(self, pages: list[int]) -> None:
        junk = cache_garbage(self.setup, self.setup.unused)
        for side, value in zip(self.pool.sides, junk, strict=True) if pages else ():
            side.fill((torch.tensor(pages)[:, None], torch.arange(self.setup.page_size)), value)

    def _case(self, spans: list[Span]) -> AttentionCase:
        return self.setup.with_lengths((new, total) for _, new, total in spans)

    def _fresh(self, spans: list[Span]) -> list[Tokens]:
        """Values for the new tokens, unlike those of any other step, place or request."""
        seed = hash((self.setup.seed, len(self.steps), *(total for _, _, total in spans)))
        case = self._case([(name, new, new) for name, new, _ in spans]).but(seed=seed)
        return list(build(case).sequences)

    def _placement(self, spans: list[Span]) -> Placement:
        scheduler = self.scheduler
        padding = [scheduler.null_page] * scheduler.width
        rows = [(scheduler.tables[name] + padding)[: scheduler.width] for name, _, _ in spans]
        return Placement(torch.tensor(rows), scheduler.page_size, scheduler.num_pages)


def _differing(one: Sequence[int], two: Sequence[int]) -> int:
    return next(axis for axis in range(len(one)) if one[axis] != two[axis])
