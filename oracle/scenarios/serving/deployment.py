"""The kernels that serve together, and the configurations that all of them take."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import fields
from random import Random
from typing import NamedTuple

from oracle.core.caller import Caller
from oracle.core.case import require
from oracle.core.op import OPTIONS
from oracle.core.paged.case import PagedCase
from oracle.core.paged.op import CACHES
from oracle.core.sizes import Size, chance
from oracle.core.violation import Violation
from oracle.engine.worker.pairwise import random_config
from oracle.ops.attention import generate
from oracle.ops.attention.case import AttentionCase
from oracle.ops.attention.op import PagedAttention
from oracle.ops.cache_write.case import WriteCase
from oracle.ops.cache_write.op import CacheWrite
from oracle.ops.copy_pages.case import CopyCase

_SIZES = ("head_size", "page_size", "heads")
_FUSED = dict.fromkeys(("q", "key", "value", *CACHES, "block_table"), "fused")
_KEPT = ("seed", "page_seed", "scale", "window", "softcap", "alibi_slopes", "causal", "signs")
_CANDIDATES = 3
_TRIES = 400
Span = tuple[str, int, int]  # a request, how many of its tokens are new, and how many there are


class Part(NamedTuple):
    """A kernel under its name."""

    name: str
    caller: Caller

    @contextlib.contextmanager
    def blamed(self, step: int, spans: Sequence[Span] = ()) -> Iterator[None]:
        """Say in which step, which kernel and, for a wrong value, for whose token."""
        print(f"In {self.name}:", flush=True)  # the last words, should it crash or hang
        try:
            yield
        except Violation as violation:
            what, evidence = "fails", violation.evidence
            if violation.kind == "wrong value" and evidence.get("result") == "state":
                what = f"stores a wrong state, in a batch of {', '.join(x for x, _, _ in spans)}"
            elif violation.kind == "wrong value" and spans:
                rows = [(r, total - new + i) for r, new, total in spans for i in range(new)]
                name, position = rows[evidence["index"][0]]
                what = f"is wrong for token {position} of request {name}"
            violation.facts = f"In step {step}, {self.name} {what}.\n{violation.facts}"
            violation.symptom = f"{self.caller.op.name}-{violation.symptom}"
            raise


class Deployment:
    """A *setup* is an attention case of one token: it fixes sizes, dtypes, scales and features."""

    def __init__(self, write: Part, attention: Part, copy: Part | None = None) -> None:
        self.write, self.attention, self.copy = write, attention, copy
        assert isinstance(write.caller.op, CacheWrite)
        assert isinstance(attention.caller.op, PagedAttention)
        self.writes, self.attends = write.caller.op, attention.caller.op
        self.parts = [write, attention, *([copy] if copy else [])]
        self.waived = {hazard for part in self.parts for hazard in part.caller.op.waived}
        self._validate()

    def draw(self, rng: Random, roomy: bool = False) -> AttentionCase:
        """The lightest of a few setups. With `roomy`, one in which every kind of step tells."""
        found, reason = [], None
        for _ in range(_TRIES):
            setup = self._random_setup(rng)
            if refusal := self.refusal(setup):
                reason = refusal
            else:
                found.append(setup)
            if len(found) >= _CANDIDATES and not (roomy and all(map(_cramped, found))):
                break
        both = f"{self.write.name} and {self.attention.name}"
        require(found, f"{both} take no configuration in common: {reason}")
        return min(
            found,
            key=lambda each: (roomy and _cramped(each), roomy and each.page_size < 3, _cost(each)),
        )

    def refusal(self, setup: AttentionCase) -> str | None:
        for part, case in ((self.attention, setup), (self.write, self.write_case(setup))):
            if reason := part.caller.op.refusal(case):
                return f"{part.name}: {reason}"
        return None

    def write_case(self, case: AttentionCase) -> WriteCase:
        """The write of a case's new tokens."""
        shared = {each.name: getattr(case, each.name) for each in fields(PagedCase)}
        return WriteCase(**shared).but(heads=_heads(self.write, case))

    def copy_case(self, setup: AttentionCase, source: str, target: str, pairs: int) -> CopyCase:
        """A copy between two of the pools' tensors, or within one."""
        strided = any(name in setup.views for name in CACHES)
        return CopyCase(
            dtype=setup.dtype,
            cache_dtype=setup.cache_dtype,
            heads=_heads(self.copy or self.write, setup),
            head_size=setup.head_size,
            value_size=setup.value_size,
            page_size=setup.page_size,
            views={"target": "fused"} if strided else {},
            pairs=pairs,
            larger=None if source == target else "target",
            of_values=target.endswith("v_cache"),
        )

    def _validate(self) -> None:
        takes_cache = self.attends.kernel.names(*CACHES)
        require(takes_cache, f"{self.attention.name} takes no cache, so it cannot serve from one")
        for name, caller in self.parts:
            for option, its, ours in (
                ("layout", caller.op.options.layout, self.attends.options.layout),
                ("device", caller.op.device, self.attends.device),
            ):
                require(
                    its == ours,
                    f"{name} has the {option} {its!r} and {self.attention.name} has {ours!r},"
                    f" so they cannot share a pool; declare the same {option} on both",
                )

    def _axes(self) -> Mapping[str, Sequence[object]]:
        """Attention's own, but where only the write declares its sizes, the write's."""
        theirs = {
            axis: self.writes.axes()[axis]
            for axis in _SIZES
            if self.writes.options.declares(OPTIONS[axis])
            and not self.attends.options.declares(OPTIONS[axis])
        }
        return {**self.attends.axes(), **theirs}

    def _random_setup(self, rng: Random) -> AttentionCase:
        """Features as for any case, and values in which every token of a history counts."""
        config = random_config(rng, self.attends, self._axes())
        drawn = self.attends.generate(rng, config, Size(3 * max(config["page_size"], 8), 2**20))
        scales = {"k_scale", "v_scale"} & set(self.writes.named_features())
        gain = 28.0 if drawn.cache_dtype == "int8" else 1.0
        setup = AttentionCase(
            **self.attends.geometry(config),
            **{name: getattr(drawn, name) for name in (*_KEPT, *scales)},
            query_lens=(1,),
            seq_lens=(2 * config["page_size"],),
            unused="large" if "finite_unused_slots" in self.waived else "nan",
            views=_FUSED if chance(rng, 0.4) and "dense_inputs" not in self.waived else {},
            probe=rng.choice(("weights", "weights", "normal")),
            k_gain=gain,
            v_gain=gain,
        )
        setup = self.attends.with_head_scales(rng, self.attends.fit_scales(setup), (gain, gain))
        if setup.probe == "normal":  # under the other probe, int4's bound would tell nothing
            setup = self.attends.with_mixed_sizes(rng, setup)
        if drawn.window:  # it must reach into an earlier page
            setup = setup.but(window=max(drawn.window, setup.page_size + 1))
        if drawn.sinks:
            setup = generate.with_sinks(rng, setup)
        if drawn.q_scale:
            setup = generate.with_quantised_q(rng, setup)
        named = {*self.writes.kernel.wants, *self.attends.kernel.wants}
        views = {name: view for name, view in setup.views.items() if name in named}
        return setup.but(seq_lens=(1,), views=views)


def _heads(part: Part, case: PagedCase) -> tuple[int, int]:
    """The pair of heads under which a kernel without queries lists the case's KV heads."""
    listed = (pair for pair in part.caller.op.options.heads if pair[1] == case.kv_heads)
    return next(listed, case.heads)


def _cramped(setup: AttentionCase) -> bool:
    """Whether a page is seldom part full, or a window hides the older pages."""
    return setup.page_size < 3 or setup.window is not None


def _cost(setup: AttentionCase) -> int:
    return sum(setup.heads) * setup.head_size * max(setup.page_size, 16)
