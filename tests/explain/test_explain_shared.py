"""The accounts that all ops share, the budget, and the diagnosis of `oracle.verify`."""

import pytest
import torch

import oracle
from oracle.core.explain import diagnosis
from oracle.core.explain.words import runs
from oracle.tools.zoo import slips
from oracle.tools.zoo.attention import ATTENTION, DECODE, WITH_LSE
from oracle.tools.zoo.rows import NORM
from tests.explain.planting import explained, words

SIZES = {"dtype": "bfloat16", "heads": (2, 2), "head_size": 32}
BATCH = {**SIZES, "page_size": 16, "query_lens": (1, 1), "seq_lens": (3, 20), "probe": "normal"}
ROWS = {**SIZES, "tokens": 2}


def wrapping(s):
    return slips.peek(s.v_view, slips.wrap(slips.offsets(s.v_view, s.page, s.row), 32))


def beside(tensor, step):
    """The element after a tensor's last, or before its first."""
    return tensor.as_strided(
        [1], [1], tensor.storage_offset() + (tensor.numel() if step > 0 else -1)
    )


def first_sequence_only(s):
    return s.batch[:1]


# fmt: off
FAULTS = [
    ("unwritten-output: Part of out is not written. out[1, :, :]", WITH_LSE,
     {"batch": first_sequence_only}, BATCH),
    ("unwritten-output: Part of out is not written. out[1, :, :]", ATTENTION,
     {"batch": first_sequence_only}, BATCH),
    ("unwritten-output: k is not written", NORM,
     {"y": lambda s: s.y if s.part == "q" else s.given}, ROWS),
    ("stray-write-input: The kernel overwrites its input q", ATTENTION,
     {"done": lambda s: s.q.mul_(2)}, BATCH),
    ("stray-write-outside: A write lands outside out", WITH_LSE,
     {"done": lambda s: slips.overrun(s.out)}, BATCH),
    ("out-of-bounds-read: The kernel reads past the end of q.", ATTENTION,
     {"rows": lambda s: s.rows + slips.times_zero(beside(s.q, 1))}, BATCH),
    ("out-of-bounds-read: The kernel reads before the start of k.", NORM,
     {"y": lambda s: s.y + slips.times_zero(beside(s.k, -1))}, ROWS),
    ("ignored-stride: The strides of q are ignored. q has strides [128, 32, 1]", ATTENTION,
     {"q": lambda s: slips.dense(s.q)}, {**BATCH, "views": {"q": "fused"}}),
    ("ignored-stride: The strides of v_cache are", ATTENTION,
     {"v_cache": lambda s: slips.dense(s.v_cache)},
     {**BATCH, "views": {"k_cache": "fused", "v_cache": "fused"}}),
    ("ignored-stride: The strides of k are", NORM, {"k": lambda s: slips.dense(s.k)},
     {**ROWS, "views": {"k": "fused"}}),
    ("wrapped-offset: An index overflows where the offset in elements reaches 2^31", DECODE,
     {"stored_v": wrapping}, {**BATCH, "min_offset": 2**31}),
    ("wrapped-offset: An index overflows where the page id reaches 2^16", DECODE,
     {"page": lambda s: s.page % 2**16}, {**BATCH, "min_page": 2**17}),
]

LOOKALIKES = {
    "a stride that is used wrongly, not ignored": (
        {"q": lambda s: s.q if s.q.is_contiguous() else -s.q}, {"views": {"q": "fused"}}),
    "a limit on pages that no integer has": (
        {"page": lambda s: s.page % 200}, {"min_page": 300}),
    "a NaN that was computed": ({"rows": lambda s: s.rows + torch.nan}, {}),
    "zeros that were computed": ({"rows": lambda s: s.rows * (s.seq == 0)}, {}),
}
# fmt: on


@pytest.mark.parametrize(
    ("expected", "plain", "hooks", "fields"), FAULTS, ids=[f[0][:50] for f in FAULTS]
)
def test_a_planted_fault_gets_its_account(expected, plain, hooks, fields):
    assert words(explained(plain, hooks, fields)).startswith(expected)


@pytest.mark.parametrize("name", LOOKALIKES)
def test_a_fault_that_only_resembles_an_account_gets_none(name):
    hooks, fields = LOOKALIKES[name]
    assert explained(ATTENTION, hooks, BATCH | fields) is None


def test_nothing_is_said_when_the_budget_ends_before_the_rivals_are_tested(monkeypatch):
    fault = ATTENTION, {"window": None}, BATCH | {"window": 2}
    assert explained(*fault).cause == "ignored-window"
    monkeypatch.setattr(diagnosis, "MAX_CALLS", 3)
    assert explained(*fault) is None


def test_verify_names_the_cause_on_a_callers_own_tensors():
    draw = torch.Generator().manual_seed(0)
    q, k, v = (torch.randn(*s, 64, generator=draw).half() for s in [(2, 8), *[(256, 16, 2)] * 2])
    given = {
        "q": q,
        "k_cache": k,
        "v_cache": v,
        "block_table": torch.randperm(256, generator=draw).int().view(2, 128),
        "seq_lens": torch.tensor([2000, 1500], dtype=torch.int32),
    }
    out = DECODE.function({"kv_head_mapping": lambda s: torch.arange(8) % 2})(**given)
    with pytest.raises(AssertionError, match="paired with the wrong KV heads"):
        oracle.verify("paged_attention", out, **given)


def test_indices_are_told_as_runs():
    assert runs([0, 1, 2, 5, 7, 8]) == "0..2, 5, 7..8"
    assert runs(range(0, 20, 2)) == "0, 2, 4, ..., 18"
