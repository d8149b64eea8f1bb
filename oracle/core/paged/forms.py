"""One batch's metadata in every form that engines use, so that adapters need no arithmetic."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from itertools import accumulate, pairwise
from typing import SupportsFloat

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from oracle.core.case import require
from oracle.core.paged.case import PagedCase
from oracle.core.paged.formats.by_token import TOKEN_SCALES
from oracle.core.paged.formats.nvfp4 import BLOCK_SCALES
from oracle.core.paged.placement import Placement
from oracle.declare import UsageError

FORMS = (
    *("block_table", "seq_lens", "query_start", "max_seq_len", "max_query_len", "page_size"),
    *("k_scale", "v_scale", "k_scale_tensor", "v_scale_tensor"),
    *("kv_indptr", "kv_indices", "last_page_len"),
    *("past_lens", "subsequence_begins", "block_indices", "block_indices_begins"),
    "max_context_len",
)
# Naming one of these forms names the feature.
ALIASES = {
    "k_scale_tensor": "k_scale",
    "v_scale_tensor": "v_scale",
    "q_scale_tensor": "q_scale",
    "num_seqs_tensor": "num_seqs",
    "subsequence_begins": "query_start",
}


def number(given: Mapping[str, object], name: str, default: float = 1.0) -> float:
    """A scalar among a caller's arguments, which may be a tensor of one element."""
    value = given.get(name, default)
    require(not isinstance(value, Tensor) or value.numel() == 1, f"{name} must be one number")
    if not isinstance(value, SupportsFloat):
        raise UsageError(f"{name} must be a number, not {value!r:.60}")
    return float(value)


def vector(given: Mapping[str, object], *names: str) -> Tensor | None:
    """The first of these that is among a caller's arguments, as a tensor of one axis."""
    name = next((name for name in names if given.get(name) is not None), None)
    if name is None:
        return None
    try:
        value = torch.as_tensor(given[name])
    except (TypeError, ValueError, RuntimeError):
        raise UsageError(f"{name} must be a tensor, not {given[name]!r:.60}") from None
    require(value.dim() == 1, f"{name} needs 1 axis, not {list(value.shape)}")
    return value


def int32(values: Iterable[int]) -> Tensor:
    return torch.tensor(list(values), dtype=torch.int32)


def starts(counts: Iterable[int]) -> Tensor:
    """0, and then the running sum."""
    return int32(accumulate(counts, initial=0))


def floats(values: Iterable[float]) -> Tensor:
    return torch.tensor(list(values), dtype=torch.float32)


def scalar(value: float) -> Tensor:
    return floats([value])


def forms(case: PagedCase, placement: Placement) -> dict[str, object]:
    """Each of `FORMS` and each kind of scale, as a value or a function that makes it."""
    counts = [case.pages(seq_len) for seq_len in case.seq_lens]

    def page_list() -> Tensor:
        table = placement.table
        return table[torch.arange(table.shape[1]) < torch.tensor(counts)[:, None]].int()

    return {
        "block_table": placement.table.int,
        "seq_lens": lambda: int32(case.seq_lens),
        "query_start": lambda: starts(case.query_lens),
        "max_seq_len": case.max_seq_len,
        "max_query_len": case.max_query_len,
        "page_size": case.page_size,
        "k_scale": case.given_scale("k_scale"),
        "v_scale": case.given_scale("v_scale"),
        "k_scale_tensor": lambda: scalar(case.given_scale("k_scale")),
        "v_scale_tensor": lambda: scalar(case.given_scale("v_scale")),
        "kv_indptr": lambda: starts(counts),
        "kv_indices": page_list,
        "last_page_len": lambda: int32(n and (n - 1) % case.page_size + 1 for n in case.seq_lens),
        "past_lens": lambda: int32(case.past_lens),
        "subsequence_begins": lambda: starts(case.query_lens),
        "block_indices": page_list,
        "block_indices_begins": lambda: starts(counts),
        "max_context_len": case.max_seq_len,
        "k_head_scales": lambda: floats(case.k_head_scales or [1] * case.kv_heads),
        "v_head_scales": lambda: floats(case.v_head_scales or [1] * case.kv_heads),
        "rotation_signs": lambda: floats(case.signs) if case.signs else None,
        **dict.fromkeys((*TOKEN_SCALES, *BLOCK_SCALES)),  # unless the pool has them
    }


def table_form(given: Mapping[str, object], page_size: int) -> dict[str, object]:
    """A caller's arguments, with what they give in another form also under its plain name."""
    plain = {ALIASES.get(name, name): value for name, value in given.items()}
    begins = vector(given, "kv_indptr", "block_indices_begins")
    pages = vector(given, "kv_indices", "block_indices")
    if begins is not None and pages is not None:
        rows = [pages[start:stop] for start, stop in pairwise(begins.tolist())]
        plain.setdefault("block_table", pad_sequence(rows, batch_first=True))
        if (last := vector(given, "last_page_len")) is not None:
            full_pages = (begins.diff() - 1).clamp(min=0)
            plain.setdefault("seq_lens", full_pages * page_size + last)
    if (past := vector(given, "past_lens")) is not None:
        edges = vector(plain, "query_start")
        plain.setdefault("seq_lens", past + (1 if edges is None else edges.diff().to(past.device)))
    return plain
