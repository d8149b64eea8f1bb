"""Spans, chunks, custom masks, sparse MLA, narrow V and batches of drafts."""

import itertools

import pytest
import torch

import oracle
from oracle import reference
from oracle.core import registry
from oracle.declare import UsageError, declaration
from oracle.tools import zoo
from tests.explain.planting import explained, words
from tests.support import first_violation, plan_of
from tests.traffic.helping import idle

PAGED = "q k_cache v_cache block_table seq_lens query_start"
LATENT = "q kv_cache block_table seq_lens query_start"
HONEST = ["masks_online_64", "narrow_v", "drafts", "sparse_mla", "sparse_mla_slots"]
SMALL = {"dtype": "bfloat16", "heads": (2, 1), "head_size": 32, "page_size": 8}


def drawn(kernel, count):
    plan = plan_of(kernel)
    return [plan.case(index) for index in range(count)]


def small_calls(kernel, count):
    """Drawn cases, each with the kernel's arguments."""
    cases = (x for x in drawn(kernel, 200)[12:] if not x.huge and sum(x.seq_lens) < 200)
    return [(x, oracle.strategies.arguments(kernel, x)) for x in itertools.islice(cases, count)]


@pytest.mark.parametrize("name", HONEST)
def test_a_right_kernel_passes(name):
    assert first_violation(zoo.ENTRIES[name].declared(), cases=30) is None


@pytest.mark.parametrize(
    ("op", "names", "compute"),
    [
        ("paged_attention", "window spans window_cuts_spans", reference.paged_attention),
        ("paged_attention", "chunk_size lookback", reference.paged_attention),
        ("paged_attention", "mask mask_start", reference.paged_attention),
        ("mla_attention", "topk_indices value_size", reference.mla_attention),
    ],
)
def test_the_judge_expects_what_the_reference_gives(op, names, compute):
    kernel = idle(op, f"{PAGED if op == 'paged_attention' else LATENT} {names}")
    judge = plan_of(kernel).op
    for case, arguments in small_calls(kernel, 12):
        expected = judge.expect(judge.build(case))
        out = compute(**arguments).out
        torch.testing.assert_close(out[expected.judged], expected.out[expected.judged])


@pytest.mark.parametrize("name", HONEST)
def test_verify_takes_a_right_call_and_not_a_wrong_one(name):
    kernel, op = zoo.ENTRIES[name].declared(), zoo.ENTRIES[name].plain.op
    calls = [pair for pair in small_calls(kernel, 40) if pair[0].probe in ("needle", "edge")]
    assert len(calls) > 2
    for _, arguments in calls:
        out = kernel(**arguments)
        arguments.pop("lse", None)
        assert oracle.verify(op, out, **arguments).share <= 1
        with pytest.raises(AssertionError, match="does not match"):
            oracle.verify(op, out * 1.5, **arguments)


def test_a_kernel_that_names_several_masks_gets_each_and_one_at_a_time():
    cases = drawn(zoo.ENTRIES["masks_online_64"].declared(), 150)
    names = ("window", "spans", "chunk_size", "mask")
    mixes = {" ".join(name for name in names if getattr(case, name)) for case in cases}
    assert mixes == {"", *names, "window spans"}


def test_the_waivers_of_a_mask_hold_in_its_bits():
    kernel = idle("paged_attention", f"{PAGED} mask", assumes=["open_prefix", "causal_mask"])
    judge = plan_of(kernel).op
    tables = [x for case in drawn(kernel, 40) for x in judge.build(case).tables if x.numel()]
    assert any(not table[-1].all() for table in tables)
    for table in tables:
        past = table.shape[1] - len(table)
        assert table[:, :past].all() and table.diagonal(past).all()
        assert not table.triu(past + 1).any()


def test_every_sequence_has_one_of_the_declared_counts_of_queries():
    cases = drawn(zoo.ENTRIES["drafts"].declared(), 60)
    assert {frozenset(case.query_lens) for case in cases} == {frozenset([n]) for n in (2, 3, 4)}


def test_the_edge_probe_points_at_both_sides_of_both_ends_of_a_span():
    judge = registry.unbound("paged_attention")
    sizes = SMALL | {"heads": (64, 1), "query_lens": (30,), "seq_lens": (60,)}
    case = judge.case_type(**sizes, probe="edge", window=3, spans=(((20, 40),),))
    q, k, *_ = judge.build(case).sequences[0]
    assert set((q[5].float() @ k[:, 0].float().T).argmax(1).tolist()) == {19, 20, 40, 41}


@pytest.mark.parametrize(
    ("op", "names", "options", "complaint"),
    [
        ("paged_attention", f"{PAGED} lookback", {}, "`lookback` means nothing without"),
        ("paged_attention", f"{PAGED} mask_start", {}, "`mask_start` means nothing without"),
        ("paged_attention", f"{PAGED} spans window_cuts_spans", {}, "without `window`"),
        ("mla_attention", f"{LATENT} topk_slots mask", {}, "never comes with `mask`"),
        ("paged_attention", PAGED, {"head_sizes": [64], "value_sizes": [128]}, "value_size 128"),
    ],
)
def test_an_impossible_declaration_is_named(op, names, options, complaint):
    with pytest.raises(UsageError, match=complaint):
        registry.bind(declaration(idle(op, names, **options)))


@pytest.mark.parametrize(
    ("more", "complaint"),
    [
        ({"chunk_size": 2, "window": 2}, "chunk_size cannot be used with window"),
        ({"mask": torch.ones(3, dtype=torch.bool), "window": 2}, "mask cannot be used with window"),
        ({"mask": torch.ones(2, dtype=torch.bool)}, "mask has 2 entries"),
        ({"spans": torch.zeros(1, 2, dtype=torch.int32)}, r"\[seqs, n, 2\]"),
        ({"chunk_size": 0}, "chunk_size is 0"),
        ({"value_size": 4}, "value_size is 4, but V has heads of 8"),
    ],
)
def test_verify_names_an_impossible_call(more, complaint):
    q, cache = torch.ones(1, 1, 8), torch.ones(1, 4, 1, 8)
    batch = {"block_table": torch.zeros(1, 1, dtype=torch.int32), "seq_lens": torch.tensor([3])}
    with pytest.raises(UsageError, match=complaint):
        oracle.verify("paged_attention", q, q=q, k_cache=cache, v_cache=cache, **batch, **more)


ONE = SMALL | {"query_lens": (6,), "seq_lens": (14,)}
TWO = SMALL | {"query_lens": (5, 5), "seq_lens": (9, 11)}


@pytest.mark.parametrize(
    ("fault", "fields", "expected"),
    [
        ("span_end_excluded", ONE | {"spans": (((7, 11),),)}, "missed-key: A span's last position"),
        (
            "window_never_cuts_spans",
            ONE | {"spans": (((2, 11),),), "window": 3, "window_cuts_spans": True},
            "ignored-window-cuts-spans",
        ),
        ("chunks_as_window", ONE | {"chunk_size": 4}, "taken for a sliding window"),
        ("mask_start_ignored", TWO | {"mask": "bits"}, "ignored-mask-start"),
        ("scale_of_v", ONE | {"value_size": 16, "probe": "weights"}, "the values' size, 16"),
    ],
)
def test_a_fault_gets_its_cause(fault, fields, expected):
    entry = zoo.ENTRIES[fault]
    plain = entry.plain.but(head_sizes=[32], value_sizes=[fields.get("value_size", 32)])
    assert expected in words(explained(plain, entry.hooks, fields))
