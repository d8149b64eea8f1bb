"""`write_attention`: store the new tokens' keys and values, then attend."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from oracle.core.caller import match_results
from oracle.core.case import require
from oracle.core.expectations import Expectations
from oracle.core.formats import saturate, torch_dtype
from oracle.core.memory import Memory
from oracle.core.op import Outputs, Result
from oracle.core.paged.pool import Pool, cache_names, cache_results
from oracle.ops.attention.arguments import arguments, fill, joined, padded_rows
from oracle.ops.attention.batch import Batch
from oracle.ops.attention.op import UNPAGED, PagedAttention, without
from oracle.ops.cache_write.judge import STORED, expect_written, stored_by_caller
from oracle.spec.definition import op


@dataclass(frozen=True)
class GivenBatch(Batch):
    """A caller's own call: the sequences as the kernel stored them, and the tokens it was given."""

    key: Tensor
    value: Tensor


@op
class WriteAttention(PagedAttention):
    name = "write_attention"
    reads_its_write = True
    arguments = (*without(PagedAttention.arguments, UNPAGED), "key", "value", "slots")

    def validate(self) -> None:
        super().validate()
        needed = ("key", "value", *cache_names(self.layout))
        require(all(map(self.kernel.names, needed)), f"it must take {', '.join(needed)}")

    def takes_keyless_rows(self, lengths: Sequence[tuple[int, int]]) -> bool:
        return False  # a new token is a key

    def pack(self, inputs: Batch, memory: Memory) -> Mapping[str, object]:
        case, placement = inputs.case, inputs.placement
        pool = Pool(memory, self.layout, case, placement)
        fill(pool, inputs, case.past_lens)
        slots = placement.slots(case.past_lens, case.seq_lens)
        pool.writable(STORED, slots)
        if "scratch_page_tail" in self.waived:
            pool.spare_tails(case, placement)
        key, value = _new_tokens(inputs)
        return arguments(inputs, self.waived) | {
            "key": padded_rows(inputs, [key]),
            "value": padded_rows(inputs, [value]),
            "slots": torch.cat([slots, torch.full((case.padding_rows,), -1)]),
        }

    def results(self, inputs: Batch) -> Sequence[Result]:
        out, lse = super().results(inputs)
        return [out, *cache_results(self.layout, inputs.case, inputs.placement.num_pages), lse]

    def expectations(self, inputs: Batch) -> Expectations:
        stored = expect_written(inputs.case, *_new_tokens(inputs))
        return {**stored, **super().expectations(inputs)}

    def from_arguments(
        self, arguments: Mapping[str, object], returned: object
    ) -> tuple[Batch, Outputs]:
        """The write is judged against `key` and `value`, and attention against what was stored."""
        before = self.batch_of(arguments)
        case, tokens = before.case, sum(before.case.query_lens)
        require(min(case.past_lens) >= 0, "seq_lens must count the new tokens")
        key, value = (self.given(arguments, name, 3).cpu() for name in ("key", "value"))
        k, v = ([case.rows, case.kv_heads, lanes] for lanes in (case.head_size, case.v_lanes))
        require([[*key.shape], [*value.shape]] == [k, v], f"key and value must be {k} and {v}")
        slots = before.placement.slots(case.past_lens, case.seq_lens)
        if "slots" in arguments:
            given = self.given(arguments, "slots", 1).tolist()
            agree = given == slots.tolist() + [-1] * case.padding_rows
            require(agree, "slots must be those of each sequence's last tokens, and then -1")
        results = match_results(returned, self.results(before), {})
        caches = {x.name: results.pop(x.name) for x in cache_results(self.layout, case, 1)}
        outputs = stored_by_caller(self, case, before.placement, arguments, caches, slots)
        after = self.batch_of({**arguments, **caches})
        batch = GivenBatch(case, after.sequences, after.placement, key[:tokens], value[:tokens])
        return batch, outputs | {name: tensor.cpu() for name, tensor in results.items()}


def _new_tokens(batch: Batch) -> tuple[Tensor, Tensor]:
    """K and V of the new tokens in the case's dtype, such that writing them stores the batch's."""
    if isinstance(batch, GivenBatch):
        return batch.key, batch.value
    case = batch.case
    spans = list(zip(batch.sequences, case.past_lens, strict=True))
    key = joined([tokens.k[past:] for tokens, past in spans]).float() * case.k_scale
    value = joined([tokens.v[past:] for tokens, past in spans]).float() * case.v_scale
    return saturate(key, torch_dtype(case.dtype)), saturate(value, torch_dtype(case.dtype))
