"""The `rope_write` op: `rope`, and then `cache_write` of the rotated k and the plain value."""

# Its cases and inputs extend those that `CacheWrite` is typed with.
# mypy: disable-error-code="override, misc"

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from random import Random
from typing import cast

from torch import Tensor

from oracle.core.caller import Caller, flattened
from oracle.core.expectations import Depending, Exact, Expectation, Expectations, Nearest
from oracle.core.explain import Diagnosis, investigate, stray_write, unwritten
from oracle.core.formats import FORMATS, Precision
from oracle.core.memory import Memory
from oracle.core.op import Config, Explanation, Law, Outputs, Result
from oracle.core.paged.op import heads_in_words
from oracle.core.sizes import HEADS, Size, chance, counted
from oracle.core.views import TOKEN_VIEWS, Activation
from oracle.core.violation import Violation
from oracle.ops.cache_write.judge import STORED, judge_stored
from oracle.ops.cache_write.op import CacheWrite
from oracle.ops.rope.arguments import pack, read_results, read_rotation, results
from oracle.ops.rope.bound import expect_rope
from oracle.ops.rope.explain import wrong_rotation
from oracle.ops.rope.op import heads_of
from oracle.ops.rope.rotary import ARGUMENTS, RotaryOp, rotary_in_words
from oracle.ops.rope_write.case import RopeWriteCase, RotatedWrite, build
from oracle.reference.layouts import LAYOUTS
from oracle.spec.definition import op
from oracle.spec.magnitudes import draw_sizes, narrower, sizes_in_words

_PER_ROW = ("q", "key", "value", "slots", "sequence", "position", "positions")


@op
class RopeWrite(RotaryOp[RopeWriteCase, RotatedWrite], CacheWrite):
    name = "rope_write"
    judge_name = "derived bound"
    case_type = RopeWriteCase
    rotated_rows = "rows"
    layouts = tuple(LAYOUTS)
    takes_scales = False
    lacks = dict.fromkeys(["capture"], "record its `rope` and its `cache_write` apart")
    features = ("interleaved", *CacheWrite.features)
    arguments = tuple(
        name
        for name in dict.fromkeys(ARGUMENTS + CacheWrite.arguments)
        if name not in ("key", "value_size")
    )

    @property
    def by_slot(self) -> bool:
        return not self.kernel.names("slices", "query_start", "subsequence_begins", "batch_indices")

    @property
    def by_position(self) -> bool:
        """Whether the kernel may find a token's slot from its position."""
        return not self.kernel.names("slots", "slices")

    def axes(self) -> Mapping[str, Sequence[object]]:
        return {**super().axes(), "heads": self.options.heads or HEADS, **self.rotary_axes()}

    def geometry(self, config: Config) -> dict[str, object]:
        return dict(config)

    def mismatch(self, case: RopeWriteCase) -> str | None:
        if self.by_position and not case.cached_positions:
            return "the case's positions are not its tokens' places in the cache"
        return super().mismatch(case)

    def generate(self, rng: Random, config: Config, size: Size) -> RopeWriteCase:
        q_heads, kv_heads = config["heads"]
        # An interpreted kernel may run a program for each head of each token.
        work = size.work * (2 if size.interpreted else kv_heads) // (q_heads + kv_heads)
        work //= 1 if size.extreme else 2
        case = cast(RopeWriteCase, CacheWrite.generate(self, rng, config, size._replace(work=work)))
        case = case.but(
            views=case.views | self.draw_views(rng, dict.fromkeys("qk", TOKEN_VIEWS)),
            exponents=draw_sizes(rng, self.drawn_precision(case.dtype), case.k_scale**2),
        )
        if not self.by_position and not chance(rng, 0.15):
            return self.draw_rotary(rng, case, size)
        if size.extreme == "positions" and kv_heads * case.head_size <= 256:
            case = case.but(seq_lens=(case.seq_lens[0] + 2**16, *case.seq_lens[1:]))
        return case.but(cached_positions=True)

    def activations(self, case: RopeWriteCase) -> Mapping[str, Activation]:
        return {**super().activations(case), **heads_of(case.q_and_k)}

    def plainer(self, case: RopeWriteCase) -> Iterator[RopeWriteCase]:
        yield from super().plainer(case)
        yield from (case.but(exponents=each) for each in narrower(case.exponents))

    def smaller(self, case: RopeWriteCase) -> Iterator[tuple[str, RopeWriteCase]]:
        yield from super().smaller(case)
        if case.cached_positions:
            yield "positions", case.but(cached_positions=False, max_position=case.max_seq_len)
        yield from self.smaller_rotary(case)

    def describe(self, case: RopeWriteCase) -> str:
        parts = (
            super()
            .describe(case)
            .replace(f"{counted(case.kv_heads, 'head')} of", f"{heads_in_words(*case.heads)} of")
        )
        return ", ".join([parts, rotary_in_words(case), *sizes_in_words(case.exponents)])

    def build(self, case: RopeWriteCase) -> RotatedWrite:
        return build(case)

    def pack(self, inputs: RotatedWrite, memory: Memory) -> Mapping[str, object]:
        return {**super().pack(inputs, memory), **pack(inputs.rotation, memory)}

    def results(self, inputs: RotatedWrite) -> Sequence[Result]:
        return [*results(inputs.rotation), *super().results(inputs)]

    def defined(self, inputs: RotatedWrite, outputs: Outputs) -> Outputs:
        return {name: outputs[name] for name in ("q", "k", *STORED)}

    def expectations(self, inputs: RotatedWrite) -> Expectations:
        case, real = inputs.case, inputs.slots >= 0
        precision = self.precision(case.dtype)
        key = Depending(lambda outputs: _stored_key(outputs["k"][real], case, precision))
        rotated = expect_rope(inputs.rotation, precision)
        return {**rotated, **super().expectations(inputs), STORED[0]: key}

    def laws(self) -> Sequence[Law]:
        return [self.measuring("batch_invariant", "alone against batched", self._alone)]

    def _alone(self, caller: Caller, case: RopeWriteCase) -> None:
        """The first sequence alone is rotated as it is in the batch."""
        write = build(case)
        together, first = caller.call(write), case.with_lengths(case.lengths[:1]).but(padding=())
        if first != case and not self.refusal(first):
            rows = write.sequence == 0
            own = {name: getattr(write, name)[rows] for name in _PER_ROW}
            placement = replace(write.placement, table=write.placement.table[:1])
            alone = caller.call(replace(write, case=first, placement=placement, **own))
            caller.agree("batch_invariant", alone, {name: together[name][rows] for name in "qk"})

    def explain(self, violation: Violation, caller: Caller | None) -> Explanation | None:
        return investigate(self, violation, caller, stray_write, _rotation, unwritten, _unrotated)

    def from_arguments(
        self, arguments: Mapping[str, object], returned: object
    ) -> tuple[RotatedWrite, Outputs]:
        """q, k and the caches among the arguments are copies from before the call."""
        given, turn = flattened(returned), read_rotation(self, arguments)
        outputs = read_results(turn, arguments, given[:2])
        plain, as_key = CacheWrite(self.kernel), {**arguments, "key": arguments["k"]}
        write, stored = plain.from_arguments(as_key, given[2:])
        own = {name: getattr(turn.case, name) for name in ("heads", "rotary_factor", "interleaved")}
        write = replace(write, case=RopeWriteCase(**vars(write.case) | own))
        inputs = RotatedWrite(**vars(write), q=turn.q, positions=turn.positions, table=turn.table)
        return inputs, {**outputs, **stored}


def _stored_key(k: Tensor, case: RopeWriteCase, precision: Precision) -> Expectation:
    """The cache holds the kernel's own k. It may convert that before or after rounding it."""
    if case.stored == k.dtype:
        return Exact(k)
    k, result = k.double(), precision.result
    slack = (result.unit + 4 * FORMATS["float32"].unit) * k.abs() + result.tiny
    return Nearest(k / case.k_scale, slack / case.k_scale)


def _rotation(diagnosis: Diagnosis) -> Explanation | None:
    return wrong_rotation(diagnosis, diagnosis.case.with_lengths([(7, 9)]))


def _unrotated(diagnosis: Diagnosis) -> Explanation | None:
    """q and k are right, and the cache holds k as it was before."""
    name, case = STORED[0], diagnosis.case
    if not diagnosis.first or diagnosis.violation.evidence["result"] != name:
        return None
    for call in diagnosis.calls([case.but(seed=case.seed + n) for n in (1, 2)]):
        key = call.inputs.key[call.inputs.slots >= 0]
        try:
            judge_stored(name, call.outputs[name], key, case.k_scale)
        except Violation:
            return None
    return Explanation("misordered-write", "The cache gets k before it is rotated.")
