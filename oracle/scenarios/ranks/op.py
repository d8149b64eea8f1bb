"""The collectives, as one rank sees them: what it is handed, and what it must return."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from random import Random
from typing import cast

import torch
import torch.distributed as dist
from torch import Tensor

from oracle.core.case import require, require_range
from oracle.core.compare import Score, shares
from oracle.core.expectations import Exact, Expectations
from oracle.core.memory import Memory
from oracle.core.op import Condition, Config, Op, Outputs, Result
from oracle.core.paged.op import heads_in_words
from oracle.core.results import Recipe
from oracle.core.sizes import Size, counted, fewer
from oracle.core.violation import Violation
from oracle.declare import choose
from oracle.ops.attention import generate, shrink
from oracle.ops.attention.arguments import arguments
from oracle.ops.attention.batch import Batch
from oracle.ops.attention.case import AttentionCase
from oracle.ops.attention.op import PagedAttention
from oracle.reference.context import CpMode, cp_rows
from oracle.scenarios.ranks.terms import EMPTY_RANK, MAX_RANKS, MODES, PREFIX, UNEVEN

SOFTMAX = ("scale", "window", "softcap", "alibi_slopes", "sinks")
_GROUP = ("rank", "ranks", "group", "cp_mode", "tokens", "shard_lens", "positions")
_PROBES = {"weights": 1.0, "normal": 2.0, "needle": 12.0, "census": 1.0}  # and their peaks


@dataclass(frozen=True, kw_only=True)
class CpCase(AttentionCase):
    """One sequence. Its new tokens are dealt to the ranks, and each has all of the cached ones."""

    ranks: int = 2
    cp_mode: str = "round_robin"

    @property
    def tokens(self) -> int:
        return self.query_lens[0]

    @property
    def prefix(self) -> int:
        return self.seq_lens[0] - self.tokens

    def sized(self, tokens: int, prefix: int) -> CpCase:
        return self.with_lengths([(tokens, tokens + prefix)])

    def shard(self, rank: int) -> Tensor:
        """The new tokens that a rank holds."""
        return cp_rows(self.tokens, rank, self.ranks, mode=cast(CpMode, self.cp_mode))

    def validate(self) -> None:
        super().validate()
        require(self.num_seqs == 1 and self.causal, "the case must be one causal sequence")
        require_range("ranks", self.ranks, 2, MAX_RANKS)
        choose("mode", self.cp_mode, MODES)


class CpAttention(PagedAttention):
    """Each rank has its shard of q, K and V, and returns the attention of every new token."""

    name = "cp_attention"
    case_type = CpCase
    features: tuple[str, ...] = (*SOFTMAX, "k_prefix")
    arguments: tuple[str, ...] = ("q", "k", "v", "v_prefix", "out", *_GROUP, *features)

    @property
    def ragged(self) -> bool:
        return True

    @property
    def modes(self) -> Sequence[str]:
        """Naming `cp_mode` means "I take both", unless the option fixes one."""
        both = self.kernel.names("cp_mode") and not self.options.declares("cp_mode")
        return MODES if both else (self.options.cp_mode,)

    @property
    def takes_prefix(self) -> bool:
        return self.kernel.names("k_prefix") and "no_prefix" not in self.waived

    @property
    def goals(self) -> Sequence[str]:
        uneven = () if "even_shards" in self.waived else (UNEVEN, EMPTY_RANK)
        return [*self.modes, *uneven, *([PREFIX] if self.takes_prefix else [])]

    def validate(self) -> None:
        Op.validate(self)
        framework = self.options.framework
        require(framework == "torch", f"torch.distributed takes no {framework} arrays; use torch")

    def facts(self) -> tuple[str, ...]:
        sizes = ("q_heads", "kv_heads", "head_size", "tokens", "prefix", "ranks")
        return (*sizes, "dtype", "cp_mode", *SOFTMAX)

    def axes(self) -> Mapping[str, Sequence[object]]:
        return {**super().axes(), "cache_dtype": ("auto",)}

    def mismatch(self, case: AttentionCase) -> str | None:
        assert isinstance(case, CpCase)
        if case.cp_mode not in self.modes:
            return f"the case is dealt {case.cp_mode}, and the kernel's cp_mode is another"
        if case.prefix and not self.takes_prefix:
            return "the case has a cached prefix, which the kernel does not take"
        return Op.mismatch(self, case)

    def draw_from(self, rng: Random, config: Config, bare: Recipe) -> CpCase:
        """A case with these lengths, ranks and mode, and values that differ by token."""
        probe = rng.choice(list(_PROBES))
        case: AttentionCase = CpCase(
            **self.geometry(config),
            **bare,
            seed=rng.randrange(2**31),
            probe=probe,
            peak=_PROBES[probe],
        )
        case = generate.with_features(rng, case, config, "scale" in self.named_features())
        case = case.but(outside_window=None, causal=True)
        return cast(CpCase, generate.with_sinks(rng, case) if config.get("sinks") else case)

    def generate(self, rng: Random, config: Config, size: Size) -> AttentionCase:
        raise NotImplementedError("the scenario chooses lengths and ranks, and calls `draw`")

    def reached(self, case: AttentionCase) -> set[str]:
        assert isinstance(case, CpCase)
        met = {UNEVEN: case.tokens % case.ranks, EMPTY_RANK: case.tokens < case.ranks}
        met |= {PREFIX: case.prefix, case.cp_mode: True, counted(case.ranks, "rank"): True}
        return {goal for goal, reached in met.items() if reached}

    def conditions(self, case: AttentionCase) -> Iterator[Condition[AttentionCase]]:
        assert isinstance(case, CpCase)
        if case.tokens % case.ranks:
            even = case.sized(case.tokens + -case.tokens % (2 * case.ranks), case.prefix)
            yield Condition("uneven_shards", UNEVEN, even, "even_shards")
        if case.tokens < case.ranks:
            yield Condition("empty_rank", EMPTY_RANK, case.sized(2 * case.ranks + 1, case.prefix))
        if case.prefix:
            yield Condition("prefix", PREFIX, case.sized(case.tokens, 0))
        yield from shrink.features(cast(AttentionCase, case))

    def smaller(self, case: AttentionCase) -> Iterator[tuple[str, AttentionCase]]:
        assert isinstance(case, CpCase)
        yield from (("prefix", case.sized(case.tokens, n)) for n in fewer(case.prefix, 0))
        yield from (("tokens", case.sized(n, case.prefix)) for n in fewer(case.tokens))
        yield from ((each.name, each.without) for each in shrink.features(case))
        sizes: Config = self.axes()
        for axis in ("heads", "head_size"):
            yield axis, self.reconfigure(case, axis, min(sizes[axis]))

    def describe(self, case: AttentionCase) -> str:
        assert isinstance(case, CpCase)
        lens = ", ".join(str(len(case.shard(rank))) for rank in range(case.ranks))
        cached = f" after {case.prefix} cached" if case.prefix else ""
        return (
            f"{case.ranks} ranks, {case.cp_mode}, {counted(case.tokens, 'token')} (as {lens})"
            f"{cached}, {heads_in_words(*case.heads)} of {case.head_size}, {case.dtype}"
        )

    def pack(self, inputs: Batch, memory: Memory) -> Mapping[str, object]:
        case, ((q, k, v, _),) = cast(CpCase, inputs.case), inputs.sequences
        rows, prefix, whole = case.shard(dist.get_rank()), case.prefix, arguments(inputs)
        return {name: whole[name] for name in SOFTMAX} | {
            "q": q[rows],
            "x": q[rows],
            "k": k[prefix + rows],
            "v": v[prefix + rows],
            "k_prefix": k[:prefix],
            "v_prefix": v[:prefix],
            "positions": prefix + rows,
            "rank": dist.get_rank(),
            "ranks": case.ranks,
            "group": dist.group.WORLD,
            "cp_mode": case.cp_mode,
            "tokens": case.tokens,
            "shard_lens": [len(case.shard(rank)) for rank in range(case.ranks)],
        }

    def results(self, inputs: Batch) -> Sequence[Result]:
        return super().results(inputs)[:1]

    def judge(self, inputs: Batch, outputs: Outputs) -> Score:
        try:
            return super().judge(inputs, outputs)
        except Violation as violation:
            interval = self.expectations(inputs)["out"].interval(outputs["out"].dtype)
            assert interval
            bound = torch.zeros(()) if interval.bounds is None else interval.bounds
            raise _if_misordered(
                violation, outputs["out"], interval.values.double(), bound
            ) from None


class CpAllGather(CpAttention):
    """Each rank has its shard of x, and returns all of x, bit for bit."""

    name = "cp_all_gather"
    features: tuple[str, ...] = ()
    arguments: tuple[str, ...] = ("x", "out", *_GROUP)

    def draw_from(self, rng: Random, config: Config, bare: Recipe) -> CpCase:
        return super().draw_from(rng, config, bare).but(probe="normal")

    def expectations(self, inputs: Batch) -> Expectations:
        return {"out": Exact(inputs.sequences[0].q)}


def _if_misordered(violation: Violation, out: Tensor, expected: Tensor, bound: Tensor) -> Violation:
    """Say so if the rows are the right ones, each of them once."""
    holds = torch.stack([shares(row, expected, bound).flatten(1).amax(1) <= 1 for row in out])
    if holds.any(0).all() and holds.any(1).all() and not holds.diagonal().all():
        row = int((~holds.diagonal()).nonzero()[0])
        token = int(holds[row].nonzero()[0])
        order = f"The rows are right but in the wrong order: row {row} holds token {token}."
        violation.facts, violation.symptom = f"{order}\n{violation.facts}", "wrong-order"
    return violation
