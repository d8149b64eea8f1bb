"""What is said of a wrong value that its op has no account of."""

import pytest
import torch

from oracle.engine.worker import study
from oracle.tools.zoo.attention import ATTENTION, WITH_LSE
from oracle.tools.zoo.caches import COPY, WRITE
from oracle.tools.zoo.rows import MERGE, NORM, RMS, ROPE
from oracle.tools.zoo.slips import changed, rounded
from tests.explain.planting import bench_for, explained

HEADS = {"dtype": "bfloat16", "head_size": 32, "tokens": 2}
ROWS = {"dtype": "bfloat16", "tokens": 2, "head_size": 40}
BATCH = {"dtype": "bfloat16", "heads": [2, 1], "head_size": 32, "page_size": 4}


def clues(plain, hooks, fields):
    caller = bench_for(plain, hooks)
    return study.clues(caller.op, caller.runner, caller.op.parse(fields), [], True)


def places(x):
    return torch.arange(len(x))


@pytest.mark.parametrize(
    ("plain", "hooks", "fields", "cause", "words"),
    [
        (RMS, {"gain": lambda s: s.gain[places(s.gain) % 32]}, ROWS, "wrong-index", "0 at 32"),
        (RMS, {"y": lambda s: s.y.flip(0)}, ROWS, "wrong-index", "rows of out are reversed"),
        (RMS, {"y": lambda s: s.y * 2}, ROWS, "output-gain", "2 times"),
        (
            MERGE,
            {"lse_b": lambda s: s.lse_b[:, :1].expand_as(s.lse_b)},
            HEADS | {"heads": [3, 3]},
            "wrong-index",
            "head of lse_b is taken from the first",
        ),
        (
            MERGE,
            {"given": lambda s: s.given[..., :1].expand_as(s.given)},
            HEADS | {"heads": [3, 3]},
            "wrong-index",
            "head of lse_a and lse_b is taken from the first",
        ),
        (
            MERGE,
            {"shares": lambda s: s.masses},
            HEADS | {"heads": [3, 3]},
            "output-gain-by-row",
            "a factor each",
        ),
        (
            COPY,
            {"moved": lambda s: s.moved[:1].expand_as(s.moved)},
            {"dtype": "bfloat16", "heads": [1, 1], "head_size": 32, "page_size": 1, "pairs": 2},
            "wrong-index",
            "taken from the first",
        ),
        (
            ROPE,
            {"cos_sin": lambda s: rounded(s.cos_sin, torch.bfloat16)},
            HEADS | {"dtype": "float16", "heads": [1, 1]},
            "narrow-arithmetic",
            "rounded to bfloat16",
        ),
    ],
)
def test_a_slip_of_any_tensor_is_named(plain, hooks, fields, cause, words):
    found = clues(plain, hooks, fields).cause
    assert found.id == cause and words in found.headline


@pytest.mark.parametrize(
    ("plain", "hooks", "fields", "words"),
    [
        (RMS, {"y": lambda s: s.y + places(s.y)[:, None] % 2}, ROWS, "every second row from 1 on"),
        (RMS, {"y": lambda s: changed(s.y, (..., slice(-3, None)), 9)}, ROWS, "the last 3 width"),
        (
            NORM,
            {"y": lambda s: changed(s.y, (slice(None), slice(16, None)), 9)},
            HEADS | {"heads": [20, 1]},
            "heads from 16 on",
        ),
        (
            ATTENTION,
            {"rows": lambda s: s.rows + (s.seq == 1)},
            BATCH | {"query_lens": [2, 3, 1], "seq_lens": [4, 5, 6]},
            "lie in sequence 1.",
        ),
    ],
)
def test_without_an_account_the_places_are_given(plain, hooks, fields, words):
    found = clues(plain, hooks, fields)
    assert found.cause is None and words in found.where


@pytest.mark.parametrize("both", [False, True])
def test_the_results_that_are_right_are_named(both):
    hooks = {"rows": lambda s: s.rows.cos(), "row_lse": lambda s: s.row_lse + both}
    found = clues(WITH_LSE, hooks, BATCH | {"query_lens": [2], "seq_lens": [4]})
    assert (found.where or "").endswith("Where out is wrong, nothing is wrong in lse.") != both


def test_a_turn_by_position_0_is_not_taken_for_an_unwritten_result():
    hooks = {"positions": lambda s: s.positions[:1].expand_as(s.positions)}
    fields = HEADS | {"heads": (1, 1), "order": "rising", "max_position": 1}
    found = explained(ROPE, hooks, fields)
    assert found is None or found.cause != "unwritten-output"


def test_one_stride_for_two_arguments_has_one_account():
    def borrowed(s):
        strides = (*s.k_cache.stride()[:2], s.key.stride(1), 1)
        return s.k_cache.as_strided(s.k_cache.shape, strides)

    fields = {"dtype": "bfloat16", "heads": (2, 2), "head_size": 32, "page_size": 4}
    fields |= {"query_lens": (2,), "seq_lens": (2,)}
    headlines = {
        explained(WRITE, {"k_cache": borrowed}, fields | {"views": dict.fromkeys(x, "padded")})[1]
        for x in (("key", "value"), ("k_cache", "v_cache"))
    }
    assert headlines == {"One stride is used for both k_cache and key."}


@pytest.mark.parametrize("garbage", ["nan", "large"])
def test_garbage_behind_an_ignored_window_leaves_its_cause_alone(garbage):
    fields = BATCH | {"heads": (1, 1), "query_lens": (2,), "seq_lens": (5,), "window": 1}
    found = explained(ATTENTION, {"window": None}, fields | {"outside_window": garbage})
    assert found.cause == "ignored-window"
