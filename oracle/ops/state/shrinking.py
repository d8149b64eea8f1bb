"""The hazards of a case with a state, the smaller cases near it, and its words."""

from __future__ import annotations

from collections.abc import Iterator

from oracle.core.op import Condition
from oracle.core.sizes import counted, fewer, sublists
from oracle.declare import dtype_name
from oracle.ops.state.batch import S
from oracle.ops.state.drawing import CHUNKS, SMALL_POOL, StateDrawing
from oracle.spec.magnitudes import narrower
from oracle.spec.shrinking import size_in_words

_MOST_SHOWN = 6  # of a case's lengths


class StateShrinking(StateDrawing[S]):
    def conditions(self, case: S) -> Iterator[Condition[S]]:
        yield from self._of_batch(case)
        yield from self._of_pool(case)
        yield from (each for each in super().conditions(case) if each.name != "big_pool")

    def _of_batch(self, case: S) -> Iterator[Condition[S]]:
        lens, every = case.query_lens, tuple(range(case.num_seqs))
        if not all(lens):
            full = case.but(query_lens=tuple(n or 1 for n in lens))
            yield Condition("no_query", "a sequence without tokens", full, "no_empty_sequences")
        if case.padding:
            real = case.but(padding=())
            yield Condition("padding", "a padding sequence", real, "no_padding_slots")
        if case.stale_rows:
            phrase = "rows past the last sequence"
            tight = case.but(stale_rows=0, query_lens=lens if any(lens) else (1,) * len(lens))
            yield Condition("stale_rows", phrase, tight, "no_padding_slots")
        if set(lens) != {1} or case.stale_rows:
            decodes = case.but(query_lens=(1,) * len(lens), stale_rows=0)
            yield Condition("query_start", "sequences of other than one token", decodes)
        if case.fresh:
            yield Condition("has_state", "a sequence without a state", case.but(fresh=()))
        if case.fresh != every and self.kernel.names("has_state"):
            phrase = "a sequence that starts from a state"
            yield Condition("prefix", phrase, case.but(fresh=every), "no_prefix")
        if case.drafts:
            yield Condition("num_accepted", "drafts", case.but(drafts=0, accepted=()))

    def _of_pool(self, case: S) -> Iterator[Condition[S]]:
        if case.unused in ("nan", "inf"):
            phrase = f"{'NaN' if case.unused == 'nan' else 'infinity'} in the unused slots"
            yield Condition("stale_slots", phrase, case.but(unused="stale"), "finite_unused_slots")
        if case.unused_elements > SMALL_POOL:
            phrase = f"slots past element 2^{case.unused_elements.bit_length() - 1} of the pool"
            yield Condition("big_pool", phrase, case.but(first_slot=0), "small_pool")
        elif case.first_slot:
            yield Condition(
                "high_slots", f"slots from {case.first_slot:,} on", case.but(first_slot=0)
            )
        elif not case.null_slot:
            yield Condition(
                "slot_0", "slot 0 in use", case.but(null_slot=True), "scratch_null_slot"
            )
        if case.transposed:
            phrase = "a state with stride 1 on its first axis"
            yield Condition("transposed_state", phrase, case.but(transposed=False), "dense_inputs")

    def plainer(self, case: S) -> Iterator[S]:
        """An exact probe is the plainest, since a failure on it names a token."""
        order = [*self.definition.exact_probes, "normal"]
        before = order.index(case.probe) if case.probe in order else len(order)
        yield from (case.but(probe=probe) for probe in order[:before])
        yield from (case.but(exponents=each) for each in narrower(case.exponents))
        if case.slot_seed is not None:
            yield case.but(slot_seed=None)

    def resizable(self) -> list[str]:
        return [name for name in super().resizable() if name != "tokens"]

    def reconfigure(self, case: S, axis: str, value: object) -> S:
        return _as_far(case, super().reconfigure(case, axis, value))

    def smaller(self, case: S) -> Iterator[tuple[str, S]]:
        yield from self.shorter(case)
        for name in self.resizable():
            for count in fewer(case.sizes[name]):
                yield name, _as_far(case, case.having(**{name: count}))

    def shorter(self, case: S) -> Iterator[tuple[str, S]]:
        """Smaller batches and pools, with states of the same size."""
        lens = case.query_lens
        yield from (("sequences", case.keep(kept)) for kept in sublists(range(case.num_seqs)))
        for most in fewer(case.max_query_len, 1, CHUNKS):
            yield "tokens", case.but(query_lens=tuple(min(n, most) for n in lens))
        for index in range(case.num_seqs) if 1 < case.num_seqs <= 8 else ():
            yield from (("tokens", case.with_length(index, n)) for n in fewer(lens[index]))
        for drafts in fewer(case.drafts, max(case.max_query_len, 1)):
            accepted = tuple(min(n, drafts) for n in case.accepted)
            yield "drafts", _as_far(case, case.but(drafts=drafts, accepted=accepted))
        for most in fewer(max(case.accepted, default=0)):
            yield "accepted", case.but(accepted=tuple(min(n, most) for n in case.accepted))
        yield from (("stale rows", case.but(stale_rows=n)) for n in fewer(case.stale_rows))
        yield from (("spare slots", case.but(spare_slots=n)) for n in fewer(case.spare_slots, 0))

    def nearby(self, case: S) -> Iterator[tuple[str, S]]:
        longest = case.query_lens.index(case.max_query_len)
        for count in filter(None, (case.max_query_len - 1, case.max_query_len + 1)):
            yield counted(count, "token"), case.with_length(longest, count)
        for words, other in super().nearby(case.but(first_slot=0)):
            yield words, _as_far(case, other.but(first_slot=case.first_slot))

    def sizes_in_words(self, case: S) -> list[str]:
        lens = [f"{n:,}" for n in case.query_lens]
        shown = ", ".join(lens[:_MOST_SHOWN]) + ", ..." * (len(lens) > _MOST_SHOWN)
        batch = f"{len(lens):,} sequences of {shown} tokens"
        words = [batch if len(lens) > 1 else counted(case.query_lens[0], "token")]
        if case.drafts:
            accepted = ", ".join(map(str, case.accepted[:_MOST_SHOWN]))
            words.append(f"{accepted} of {counted(case.drafts, 'draft')} accepted")
        words += self.state_in_words(case)
        return words if self.sliding else [*words, f"{dtype_name(case.dtype_of('state'))} state"]

    def state_in_words(self, case: S) -> list[str]:
        return [size_in_words(name, n) for name, n in case.sizes.items() if name != "tokens"]


def _as_far(case: S, other: S) -> S:
    """With states of another size, element 2^31 lies in another slot."""
    return other.far() if case.is_far else other
