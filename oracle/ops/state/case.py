"""The case of an op with a state: its sequences, and where their states lie in the pool."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import TYPE_CHECKING, ClassVar, Self

import torch
from torch import Tensor

from oracle.core.case import MAX_ELEMENTS, require, require_range
from oracle.core.formats import torch_dtype
from oracle.core.stream import Stream
from oracle.declare import choose
from oracle.spec.case import DefinedCase

if TYPE_CHECKING:
    from oracle.ops.state.definition import Recurrence

PADDING = -1  # in an op's inputs. A kernel gets its own `padding_slot` instead.
FILLS = ("zero", "stale", "nan", "inf")
MAX_SEQS = 2**16
MAX_TOKENS = 2**20  # of one sequence
MAX_DRAFTS = 256


@dataclass(frozen=True, kw_only=True)
class StateCase(DefinedCase):
    """`unused` is what the pool holds where no sequence starts: "stale" stands for old states."""

    query_lens: tuple[int, ...] = (1,)
    stale_rows: int = 0  # past the last sequence
    fresh: tuple[int, ...] = ()  # the sequences that start from zeros
    padding: tuple[int, ...] = ()  # the sequences that are padding
    drafts: int = 0  # the states that a sequence keeps for a rollback
    accepted: tuple[int, ...] = ()  # of each sequence's last drafts
    state_dtype: str = "auto"  # that is, the case's own
    slot_seed: int | None = None  # without one the slots are in order
    spare_slots: int = 0
    null_slot: bool = False  # whether slot 0 is kept from every sequence
    transposed: bool = False  # whether a state has stride 1 on its first axis

    if TYPE_CHECKING:
        definition: ClassVar[Recurrence]

    def __post_init__(self) -> None:
        vars(self)["tokens"] = sum(self.query_lens) + self.stale_rows

    @classmethod
    def of(cls, dtype: str, values: Mapping[str, object]) -> Self:
        return super().of(dtype, {"tokens": 1, **values})

    @property
    def num_seqs(self) -> int:
        return len(self.query_lens)

    @property
    def max_query_len(self) -> int:
        return max(self.query_lens)

    @property
    def query_start(self) -> list[int]:
        return list(accumulate(self.query_lens, initial=0))

    def dtype_of(self, name: str) -> torch.dtype:
        if name == "state" and self.state_dtype != "auto":
            return torch_dtype(self.state_dtype)
        return super().dtype_of(name)

    # The pool.

    @property
    def state_shape(self) -> tuple[int, ...]:
        return self.definition.signature.tensors["state"].at(self.sizes)

    @property
    def window(self) -> int | None:
        """The columns of a state that slides. Its drafts then overlap in one slot."""
        return self.state_shape[-1] if self.definition.base.sliding else None

    @property
    def slot_shape(self) -> tuple[int, ...]:
        *rows, columns = self.state_shape
        return *rows, columns + (self.drafts - 1 if self.drafts and self.window else 0)

    @property
    def slot_elements(self) -> int:
        return math.prod(self.slot_shape)

    @property
    def slots_each(self) -> int:
        return 1 if self.window else max(self.drafts, 1)

    @property
    def num_slots(self) -> int:
        """From `first_slot` on."""
        return self.null_slot + self.num_seqs * self.slots_each + self.spare_slots

    def slots(self) -> Tensor:
        """int32 [seqs], or [seqs, drafts] where each draft has a slot, from `first_slot` on."""
        count, seed = self.num_slots - self.null_slot, self.slot_seed
        order = torch.arange(count) if seed is None else Stream(seed, "slots").permutation(count)
        slots = (order[: count - self.spare_slots] + self.null_slot).view(self.num_seqs, -1)
        slots[list(self.padding)] = PADDING
        return (slots if self.drafts and not self.window else slots[:, 0]).int()

    @property
    def is_far(self) -> bool:
        return self.unused_elements >= 2**31

    # Other batches.

    def keep(self, sequences: Sequence[int]) -> Self:
        """The case with only these of its sequences, in this order."""
        fresh, padding = set(self.fresh), set(self.padding)
        return self.but(
            query_lens=tuple(self.query_lens[old] for old in sequences),
            accepted=tuple(self.accepted[old] for old in sequences) if self.drafts else (),
            fresh=tuple(new for new, old in enumerate(sequences) if old in fresh),
            padding=tuple(new for new, old in enumerate(sequences) if old in padding),
        )

    def with_length(self, sequence: int, tokens: int) -> Self:
        lens = self.query_lens
        return self.but(query_lens=(*lens[:sequence], tokens, *lens[sequence + 1 :]))

    def validate(self) -> None:
        require_range("the number of sequences", self.num_seqs, 1, MAX_SEQS)
        require_range("drafts", self.drafts, 0, MAX_DRAFTS)
        for count in (min(self.query_lens), self.max_query_len):
            require_range("a sequence's length", count, 0, self.drafts or MAX_TOKENS)
        require_range("stale_rows", self.stale_rows, 0, MAX_TOKENS)
        require_range("spare_slots", self.spare_slots, 0, MAX_SEQS * MAX_DRAFTS)
        for index in (*self.fresh, *self.padding):
            require_range("a sequence in fresh or padding", index, 0, self.num_seqs - 1)
        wanted = self.num_seqs if self.drafts else 0
        require(len(self.accepted) == wanted, f"accepted should have {wanted} entries")
        for count in set(self.accepted):
            require_range("an entry of accepted", count, 1, self.drafts)
        choose("fill of unused slots", self.unused, FILLS)
        super(StateCase, self.but(unused="zero")).validate()
        wide = () if self.window else ("float32",)
        choose("state dtype", self.state_dtype, dict.fromkeys(("auto", self.dtype, *wide)))
        require(self.window or not self.transposed, "only a convolution's state is transposed")
        require_range("the size of the pool", self.num_slots * self.slot_elements, 0, MAX_ELEMENTS)
        require_range("first_slot", self.first_slot, 0, 2**31 - self.num_slots)
