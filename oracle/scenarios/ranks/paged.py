"""Our own collective around a target's `paged_attention`, which attends on each rank."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial

from torch import Tensor

from oracle.core.caller import Caller, Launch
from oracle.core.memory import Memory
from oracle.core.op import Op
from oracle.declare import Kernel, parameters
from oracle.ops.attention.batch import Batch, Tokens
from oracle.ops.attention.case import AttentionCase
from oracle.ops.attention.op import PagedAttention
from oracle.scenarios.ranks import own
from oracle.scenarios.ranks.op import SOFTMAX, CpAttention, CpCase
from oracle.scenarios.ranks.terms import MODES


class AroundPaged(CpAttention):
    """To the kernel, each run of consecutive queries is a sequence that ends with that run."""

    def __init__(self, inner: Caller, device: str) -> None:
        assert isinstance(inner.op, PagedAttention)
        self.inner, self.paged = inner, inner.op
        options = replace(inner.op.options, supports=None)
        super().__init__(Kernel(self.name, own.around, parameters(own.around), options), device)

    @property
    def modes(self) -> Sequence[str]:
        return MODES

    def validate(self) -> None:
        """The kernel was checked as a `paged_attention`."""

    def named_features(self) -> list[str]:
        return [*(name for name in self.paged.named_features() if name in SOFTMAX), "k_prefix"]

    def mismatch(self, case: AttentionCase) -> str | None:
        """Every rank gives the same answer, so that none is left waiting."""
        assert isinstance(case, CpCase)
        for rank in range(case.ranks):
            runs = self._runs(case.prefix + case.shard(rank))
            if runs and (refusal := self.paged.refusal(case.with_lengths(runs))):
                return refusal
        return Op.mismatch(self, case)

    def pack(self, inputs: Batch, memory: Memory) -> Mapping[str, object]:
        return {**super().pack(inputs, memory), "attend": lambda: partial(self._attend, inputs)}

    def _attend(self, whole: Batch, q: Tensor, k: Tensor, v: Tensor, positions: Tensor) -> Tensor:
        runs, k, v = self._runs(positions), k.cpu(), v.cpu()
        queries = zip(q.cpu().split([new for new, _ in runs]), runs, strict=True)
        batch = whole.rebatched([Tokens(rows, k[:end], v[:end]) for rows, (_, end) in queries])
        return Launch(self.inner, batch).unjudged()["out"].to(q.device)

    def _runs(self, positions: Tensor) -> list[tuple[int, int]]:
        """How many queries each run has, and how many keys."""
        runs: list[tuple[int, int]] = []
        chunks = self.paged.ragged and not self.paged.kernel.names("num_decodes")
        for position in positions.tolist():
            joins = chunks and runs and runs[-1][1] == position
            runs.append((1 + (runs.pop()[0] if joins else 0), position + 1))
        return runs
