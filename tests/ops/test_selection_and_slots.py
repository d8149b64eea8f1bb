"""The judges, generators and causes of the selection ops, the slot tables and `merge_many`."""

import contextlib
import functools
import math
from types import SimpleNamespace

import pytest
import torch

import oracle
from oracle.core import registry
from oracle.core.caller import Caller, match_results
from oracle.core.op import takes
from oracle.core.violation import Violation
from oracle.declare import UsageError, declaration
from oracle.engine.worker.plan import Plan
from oracle.reference.selection import indexer_logits
from oracle.tools.zoo import ENTRIES
from tests.traffic.helping import reopened

OPS = ("top_k", "indexer_logits", "merge_many", "slot_mapping", "key_slots")
HERE = SimpleNamespace(
    device=torch.device("cpu"),
    kept={},
    send=lambda x: x,
    receive=lambda x: x,
    guard=lambda *_: contextlib.nullcontext(),
)
int32 = functools.partial(torch.tensor, dtype=torch.int32)


def bound(name):
    return registry.bind(declaration(ENTRIES[name].declared()))


def first_failure(op, cases):
    plan = Plan(op, "standard", 0, interpreted=False)
    for case in map(plan.case, range(cases)):
        try:
            Caller(op, HERE).call(op.build(op.parse(case.to_json())))
        except Violation as violation:
            return violation
    return None


@pytest.mark.parametrize(
    "name", [n for n, x in ENTRIES.items() if x.plain.op in OPS and not x.kind]
)
def test_an_honest_kernel_passes_the_first_cases(name):
    assert first_failure(bound(name), 20) is None


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("top_k_skips_last_byte", "crowded-scores"),
        ("top_k_zero_has_a_sign", "signed-zero"),
        ("top_k_padding_unwritten", "unwritten-output"),
        ("top_k_masks_with_minus_inf", "index-outside"),
        ("indexer_weights_before_relu", "misordered-relu"),
        ("indexer_whole_tiles_of_heads", "dropped-heads"),
        ("merge_many_32_parts_at_most", "missed-part"),
        ("slot_in_32_bits", "wrapped-offset"),
        ("first_key_aligned_to_its_page", "unaligned-start"),
        ("offset_by_mask", "odd-page-size"),
    ],
)
def test_a_fault_is_caught_early_and_named(name, cause):
    op = bound(name)
    assert op.explain(first_failure(op, 100), Caller(op, HERE)).cause == cause


@pytest.mark.parametrize(
    "name", ["top_k", "indexer", "merge_many_online", "slot_mapping", "key_slots"]
)
def test_a_captured_call_replays_and_so_does_each_part_of_it(name, tmp_path):
    kernel, plan = ENTRIES[name].declared(), Plan(bound(name), "quick", 0, interpreted=False)
    cases = (plan.case(index).but(views={}, first_slot=0) for index in range(2, 99))
    case = next(
        x for x in cases if min(x.sizes.values()) and vars(x).get("marks", ("-inf",)) == ("-inf",)
    )
    with oracle.capture(tmp_path) as capture:
        returned = kernel(**oracle.strategies.arguments(kernel, case))
    op, recorded = reopened(capture.paths[0], kernel)
    assert not op.refusal(recorded)
    inputs = op.build(recorded)
    Caller(op, HERE).call(inputs)
    assert op.judge(inputs, match_results(returned, op.results(inputs), {})).informative
    for part in [x for _, x in op.smaller(recorded) if takes(op, x)][:6]:
        Caller(op, HERE).call(op.build(part))


def test_a_standard_plan_of_top_k_reaches_the_stated_ranges():
    op = bound("top_k")
    op._in_range = lambda case: case  # which would build each case
    cases = list(map(Plan(op, "standard", 0, interpreted=False).case, range(2400)))
    longest = [(x, max((length for length, _ in x.batch), default=0)) for x in cases]
    assert max(length for _, length in longest) == 2**20
    assert max(x.sizes["rows"] for x in cases) > 2048
    assert sum(x.probe == "crowded" and length > 2**16 for x, length in longest) >= 5
    for k in (512, 2048, 8192):
        assert {-1, 0, 1} <= {n - k for x in cases if x.sizes["k"] == k for n, _ in x.batch}


SCORES = torch.tensor([[math.nan, 3, 0.0, -0.0, -math.inf, 0.0, math.nan]])


def verify_picks(picks, **options):
    arguments = {"scores": SCORES, "lengths": int32([5]), "row_starts": int32([1])}
    return oracle.verify("top_k", int32([picks]), **arguments, k=len(picks), **options)


@pytest.mark.parametrize(
    ("picks", "ties"),
    [
        ([4, 0], "any"),
        ([2, 0], "any"),
        ([1, 0, 2], "first"),
        ([4, 0], "last"),
        ([3, 4, 0, 1, 2, -1], "any"),
    ],
)
def test_right_picks_pass_in_any_order(picks, ties):
    assert verify_picks(picks, ties=ties).share == 0


@pytest.mark.parametrize(
    ("picks", "ties", "words"),
    [
        ([1, 2], "any", "leaves out 0, whose score is 3"),
        ([0, 3], "any", "is 3, whose score is -inf"),
        ([0, 0], "any", "taken twice"),
        ([0, 5], "any", "is 5, which is no candidate"),
        ([0, -1], "any", "where a pick is due"),
        ([0, 1, 2, 3, 4, 0], "any", "where -1 must follow"),
        ([-1, 0, 1, 2, 3, 4], "any", "where -1 must follow"),
        ([0, 4], "first", 'ties="last"'),
    ],
)
def test_wrong_picks_are_put_in_words(picks, ties, words):
    with pytest.raises(AssertionError, match=words):
        verify_picks(picks, ties=ties)


def test_logits_may_have_any_width_that_holds_each_position():
    rng = torch.Generator().manual_seed(0)
    q, k = (torch.randn(n, 16, 64, generator=rng).to(torch.float8_e4m3fn) for n in (2, 5))
    arguments = {
        "q": q,
        "weights": torch.randn(2, 16, generator=rng),
        "k_cache": k,
        "k_scale_cache": torch.rand(5, 16, generator=rng),
        "block_table": int32([[4, 1, -1], [4, -1, -1]]),
        "seq_lens": int32([20, 3]),
    }
    logits = indexer_logits(**arguments).float()
    for width in (20, 48, 100):
        result = torch.nn.functional.pad(logits, (0, width - 48)).nan_to_num(neginf=7)
        assert oracle.verify("indexer_logits", result, **arguments).share < 1
    with pytest.raises(AssertionError, match=r"out\[0, 19\] is nan"):
        oracle.verify("indexer_logits", logits[:, :19], **arguments)


def test_verify_reads_the_number_of_keys_from_the_offsets():
    arguments = {"block_table": int32([[7, 2], [0, 9]]), "page_size": 2, "first_key": int32([1, 0])}
    oracle.verify("key_slots", int32([15, 4, 0]), kv_indptr=int32([0, 2, 3]), **arguments)
    with pytest.raises(AssertionError, match="begin at position 0"):
        oracle.verify("key_slots", int32([14, 15, 0]), kv_indptr=int32([0, 2, 3]), **arguments)
    with pytest.raises(UsageError, match="kv_indptr must start at 0 and never fall"):
        oracle.verify("key_slots", int32([0]), kv_indptr=int32([0, 2, 1]), **arguments)


@pytest.mark.parametrize(
    ("op", "fields", "words"),
    [
        ("top_k", {"rows": 1, "columns": 9, "k": 10**7}, "k is 10,000,000, outside the limits"),
        (
            "key_slots",
            {"seqs": 2, "width": 1, "keys": 3, "page_size": 4, "segments": [3]},
            "segments",
        ),
        ("merge_many", {"parts": 0, "tokens": 1, "heads": [1, 1], "head_size": 8}, "parts is 0"),
    ],
)
def test_a_bad_case_is_named(op, fields, words):
    with pytest.raises(UsageError, match=words):
        registry.unbound(op).parse({"dtype": "float32", **fields})
