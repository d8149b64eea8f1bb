"""`partitioned_decode`: decode in partitions of the context, as TGI's and vLLM's V2 kernels do."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from random import Random

import torch

from oracle.core.case import MAX_ELEMENTS, require, require_range
from oracle.core.formats import torch_dtype
from oracle.core.memory import Memory
from oracle.core.op import Config
from oracle.core.paged.case import MAX_SEQ_LEN
from oracle.core.paged.forms import number
from oracle.core.sizes import PAGE_SIZES, Size, chance, fewer
from oracle.core.views import Activation
from oracle.ops.attention.batch import Batch
from oracle.ops.attention.case import AttentionCase
from oracle.ops.attention.op import PagedAttention, without
from oracle.spec.definition import op

PARTITION_SIZE = 512  # unless the kernel names it
_RAGGED = ("query_start", "subsequence_begins")
_MOST_SCRATCH = 2**23


@dataclass(frozen=True, kw_only=True)
class PartitionedCase(AttentionCase):
    partition_size: int = PARTITION_SIZE

    @property
    def scratch_shape(self) -> tuple[int, int, int]:
        return self.rows, self.q_heads, -(-self.max_seq_len // self.partition_size)

    @property
    def scratch_elements(self) -> int:
        rows, heads, partitions = self.scratch_shape
        return rows * heads * partitions * self.v_lanes

    @property
    def steps(self) -> list[int]:
        return [*super().steps, self.partition_size]

    def validate(self) -> None:
        super().validate()
        require_range("partition_size", self.partition_size, 1, MAX_SEQ_LEN)
        require_range("the size of tmp_output", self.scratch_elements, 0, MAX_ELEMENTS)


@op
class PartitionedDecode(PagedAttention[PartitionedCase]):
    """The three buffers are the kernel's to use: they start poisoned, and only `out` is judged."""

    name = "partitioned_decode"
    case_type = PartitionedCase
    features = without(PagedAttention.features, _RAGGED)
    arguments = (
        *without(PagedAttention.arguments, _RAGGED),
        *("partition_size", "exp_sums", "max_logits", "tmp_output"),
    )
    # V2 adds 1e-6 to a partition's denominator and to the reduction's. Both are at least 1.
    weight_bias = 2e-6
    extremes = ("reach", "context", "sequences", "context", "context")

    def validate(self) -> None:
        super().validate()
        require(not self.options.query_lens, "it has one query a sequence: omit `query_lens`")

    def facts(self) -> tuple[str, ...]:
        return (*super().facts(), "partition_size")

    def axes(self) -> Mapping[str, Sequence[object]]:
        dividing = [size for size in PAGE_SIZES if PARTITION_SIZE % size == 0]
        return {**super().axes(), "page_size": self.options.page_sizes or dividing}

    def mismatch(self, case: PartitionedCase) -> str | None:
        if case.partition_size != PARTITION_SIZE and not self.kernel.names("partition_size"):
            return "the case uses partition_size, which the kernel does not name"
        if case.partition_size % case.page_size and self.kernel.names("partition_size"):
            return "the case's partitions are not whole pages"
        return super().mismatch(case)

    def generate(self, rng: Random, config: Config, size: Size) -> PartitionedCase:
        case = super().generate(rng, config, size)
        if not self.kernel.names("partition_size"):
            return case
        # Mostly small enough that a short context has several partitions.
        usual = case.max_seq_len > 256 and chance(rng, 0.4)
        tokens = PARTITION_SIZE if usual else rng.choice((16, 32, 32, 64, 64, 128, 256, 512))
        case = case.but(partition_size=max(tokens // case.page_size, 1) * case.page_size)
        while case.scratch_elements > _MOST_SCRATCH and case.partition_size < case.max_seq_len:
            case = case.but(partition_size=2 * case.partition_size)
        return case

    def activations(self, case: PartitionedCase) -> Mapping[str, Activation]:
        partial = Activation((*case.scratch_shape, case.v_lanes), contiguous=True)
        return {**super().activations(case), "tmp_output": partial}

    def smaller(self, case: PartitionedCase) -> Iterator[tuple[str, PartitionedCase]]:
        for pages in fewer(case.partition_size // case.page_size):
            size = pages * case.page_size
            if size >= 16 and pages & (pages - 1) == 0:
                yield "partition_size", case.but(partition_size=size)
        yield from super().smaller(case)

    def describe(self, case: PartitionedCase) -> str:
        return f"{super().describe(case)}, partitions of {case.partition_size}"

    def pack(self, inputs: Batch, memory: Memory) -> Mapping[str, object]:
        case = inputs.case
        assert isinstance(case, PartitionedCase)
        buffers = {
            "exp_sums": (case.scratch_shape, torch.float32),
            "max_logits": (case.scratch_shape, torch.float32),
            "tmp_output": ((*case.scratch_shape, case.v_lanes), torch_dtype(case.dtype)),
        }
        for name in filter(self.kernel.names, buffers):
            memory.writable(name, memory.result(name, *buffers[name]))
        return {**super().pack(inputs, memory), "partition_size": case.partition_size}

    def own_fields(self, arguments: Mapping[str, object]) -> dict[str, object]:
        return {"partition_size": int(number(arguments, "partition_size", PARTITION_SIZE))}
