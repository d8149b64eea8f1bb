"""What the ops with a state share, and the delta rule's probes and bound."""

import functools
from dataclasses import replace
from random import Random

import pytest
import torch

import oracle
from oracle.core import registry
from oracle.core.case import digest
from oracle.core.laws import laws_of
from oracle.core.violation import Violation
from oracle.declare import UsageError, declaration
from oracle.engine.worker.plan import Plan
from oracle.ops.state.running import decayed_sums
from oracle.tools import zoo
from oracle.tools.zoo.delta import CHUNKED, STEPWISE, with_drafts
from oracle.tools.zoo.entry import Entry
from oracle.traffic import worker
from tests.support import first_violation
from tests.traffic.helping import bench_of, idle, reopened

SMALL = {"dtype": "bfloat16", "tokens": 1, "heads": [4, 2], "head_size": 16, "value_size": 16}
BATCH = {"query_lens": [3, 0, 2, 18], "fresh": [2], "padding": [0], "stale_rows": 2}
POOL = {"slot_seed": 1, "spare_slots": 1, "unused": "nan", "state_dtype": "float32"}
DRAFTS = {"query_lens": [2, 3], "drafts": 3, "accepted": [3, 2], "fresh": [], "padding": []}


def bound(plain, **hooks):
    kernel = Entry("kernel", plain, hooks).declared()
    return kernel, registry.bind(declaration(kernel))


def case_of(op, **fields):
    return op.parse(SMALL | BATCH | POOL | fields)


def failure(op, case, law="matches the reference"):
    caller = bench_of(op)
    with pytest.raises(Violation) as caught:
        laws_of(op)[law].check(caller, case)
    return caught.value, caller


@pytest.mark.parametrize("name", [x for x, y in zoo.ENTRIES.items() if "delta" in x and not y.kind])
def test_an_honest_kernel_passes(name):
    assert first_violation(getattr(zoo, name), 30) is None


@pytest.mark.parametrize(
    ("cause", "plain", "hooks", "fields"),
    [
        ("stale-state", STEPWISE, {"carried": lambda s: s.held}, {}),
        ("leaked-slot", STEPWISE, {"carried": lambda s: s.held * s.has_state[s.seq]}, {}),
        ("ignored-state", STEPWISE, {"carried": lambda s: torch.zeros_like(s.held)}, {}),
        ("state-not-stored", STEPWISE, {"stores": []}, {}),
        ("padding-slot", STEPWISE, {"skipped": lambda s: not s.length}, {"unused": "stale"}),
        ("empty-slot", STEPWISE, {"skipped": lambda s: s.slots[s.seq, 0] < 0}, {"fresh": [1]}),
        ("wrong-slot", STEPWISE, {"stores": lambda s: [(s.slot - 1, s.final)]}, {"padding": []}),
        ("wrapped-offset", STEPWISE, {"slot": lambda s: s.slot % 256}, {"first_slot": 300}),
        ("wrong-draft", with_drafts(STEPWISE), {"last_draft": 0}, DRAFTS),
        ("lost-state", CHUNKED, {"chunk": 16, "incoming": lambda s: s.carried}, {}),
        ("undecayed-start", CHUNKED, {"kept": lambda s: s.incoming}, {}),
        ("undecayed-prediction", STEPWISE, {"predicted": lambda s: s.before @ s.key}, {}),
        ("wrong-head", STEPWISE, {"head": lambda s: torch.arange(4) % 2}, {}),
        ("ignored-l2norm", STEPWISE, {"l2norm": False}, {"l2norm": True}),
    ],
)
def test_a_fault_is_caught_and_named(cause, plain, hooks, fields):
    _, op = bound(plain, **hooks)
    probe = "dictionary" if cause == "lost-state" else "normal"
    assert op.explain(*failure(op, case_of(op, probe=probe, **fields))).cause == cause


def test_a_fault_at_tokens_that_do_not_decay_is_named():
    right, _ = bound(STEPWISE)

    @functools.wraps(right)
    def erasing(**given):
        g = given["log_decay"]
        return right(**given | {"log_decay": g.where((g != 0) | (g.cumsum(0) == 0), -30.0)})

    op = registry.bind(replace(declaration(right), function=erasing))
    case = case_of(op, probe="normal", query_lens=[40], fresh=[], padding=[], stale_rows=0)
    assert op.explain(*failure(op, case)).cause == "no-decay"


def test_the_dictionary_tells_one_wrong_unit_after_thousands_of_tokens_and_names_the_token():
    _, op = bound(CHUNKED)
    case = case_of(op, query_lens=[1, 3000], fresh=[], probe="dictionary", heads=[1, 1])
    inputs = op.build(case)
    outputs = bench_of(op).call(inputs)
    outputs["out"][2901, 0, 5] += 16**-0.5
    with pytest.raises(Violation) as caught:
        op.judge(inputs, outputs)
    assert "token 2,900 of sequence 1, whose first wrong token is 2,900" in caught.value.facts


def test_a_bound_that_has_passed_the_values_is_not_informative():
    _, op = bound(STEPWISE)
    inputs = op.build(case_of(op, query_lens=[1, 200], fresh=[], probe="normal"))
    for factor, informative in ((0, False), (8, True)):
        caller = bench_of(op)
        caller.call(inputs.having(log_decay=torch.full_like(inputs.tensors["log_decay"], -factor)))
        assert caller.score.informative == informative


def test_chunk_invariant_is_a_law_once_it_is_promised():
    _, op = bound(CHUNKED.but(promises=["chunk_invariant"]))
    violation, _ = failure(op, case_of(op, probe="alike_keys"), "chunked against whole")
    assert violation.symptom == "not-chunk_invariant"


def test_drafts_of_a_convolution_do_not_depend_on_their_slot_or_its_other_columns():
    op = registry.bind(declaration(zoo.conv_drafts))
    sizes = {"dtype": "bfloat16", "tokens": 1, "channels": 5, "width": 4, "null_slot": True}
    caller = bench_of(op)
    laws_of(op)["slots moved"].check(caller, op.parse(sizes | DRAFTS | {"unused": "stale"}))
    assert caller.traits == {"page_invariant": True}


def test_a_standard_plan_passes_every_edge_of_a_chunk_and_the_limits_of_a_batch():
    plan = Plan(bound(STEPWISE)[1], "standard", 0, interpreted=False)
    cases = [plan.case(index) for index in range(plan.total)]
    exact = {n for case in cases if case.probe == "dictionary" for n in case.query_lens}
    assert {17, 33, 65, 129, 257, 513, 1025} <= exact
    assert max(exact) > 8192
    assert max(case.num_seqs for case in cases) > 256
    assert any(case.is_far for case in cases)


def test_waivers_leave_their_hazards_out():
    waivers = ["scratch_null_slot", "no_empty_sequences", "no_padding_slots", "small_pool"]
    plan = Plan(bound(STEPWISE.but(assumes=waivers))[1], "quick", 0, interpreted=False)
    for case in map(plan.case, range(150)):
        assert all(case.query_lens)
        assert not (case.padding or case.stale_rows or case.is_far)
        assert (case.slots() + case.first_slot).min() > 0


def test_slot_0_may_change_only_if_it_is_scratch():
    spoil = {"done": lambda s: s.state[0].fill_(1)}
    _, op = bound(STEPWISE.but(assumes=["scratch_null_slot"]), **spoil)
    bench_of(op).call(op.build(case := case_of(op, null_slot=True)))
    assert failure(bound(STEPWISE, **spoil)[1], case)[0].kind == "stray write"


@pytest.mark.parametrize(
    ("wants", "options", "complaint"),
    [
        ("state log_decay channel_log_decay", {}, "no such set: log_decay, channel_log_decay"),
        ("state beta raw_decay", {}, "no such set: beta, raw_decay"),
        ("state draft_slots", {}, "comes with `num_accepted`"),
        ("state state_slots num_accepted", {}, "in place of `state_slots`"),
        ("q state_slots", {}, "must name it"),
        ("state", {"dtypes": ["float16"], "state_dtypes": ["bfloat16"]}, "`state_dtypes`"),
    ],
)
def test_an_impossible_kernel_is_a_usage_error(wants, options, complaint):
    with pytest.raises(UsageError, match=complaint):
        registry.bind(declaration(idle("delta_rule", wants, **options)))


@pytest.mark.parametrize(
    ("fields", "complaint"),
    [
        ({"heads": [4, 3]}, "3 k_heads do not divide 4"),
        ({"query_lens": [2**20 + 1, 1, 1]}, "a sequence's length is 1,048,577"),
        (DRAFTS | {"accepted": [4, 1]}, "an entry of accepted is 4"),
        ({"state_dtype": "float16"}, "unknown state dtype"),
        ({"fresh": [4]}, "a sequence in fresh or padding is 4"),
    ],
)
def test_an_impossible_case_is_a_usage_error(fields, complaint):
    with pytest.raises(UsageError, match=complaint):
        case_of(registry.unbound("delta_rule"), **fields)


def real_call(kernel, case):
    """The arguments before a call, and the results after it."""
    arguments = oracle.strategies.arguments(kernel, case)
    before = arguments | {"state": arguments["state"].clone()}
    return before, kernel(**arguments), arguments["state"]


@pytest.mark.parametrize(("plain", "fields"), [(CHUNKED, {}), (with_drafts(STEPWISE), DRAFTS)])
def test_verify_judges_out_and_the_whole_pool(plain, fields):
    kernel, op = bound(plain)
    case = case_of(op, probe="sparse_keys", **fields)
    before, out, pool = real_call(kernel, case)
    assert oracle.verify("delta_rule", (out, pool), **before, padding_slot=-1).share < 1
    spare = next(slot for slot in range(len(pool)) if slot not in case.slots())
    for slot, complaint in ((spare, "leave alone"), (case.slots()[-1], "slots written")):
        with pytest.raises(AssertionError, match=complaint):
            spoilt = pool.index_fill(0, torch.as_tensor(slot).flatten().long(), 9)
            oracle.verify("delta_rule", (out, spoilt), **before, padding_slot=-1)
    with pytest.raises(UsageError, match="the pool is judged too"):
        oracle.verify("delta_rule", out, **before, padding_slot=-1)


@pytest.mark.parametrize(
    "name", ["delta_stepwise", "delta_drafts_raw_gates", "conv_drafts", "ssm_decode"]
)
def test_a_capture_has_the_calls_results_and_every_part_of_it_stands_alone(name, tmp_path):
    kernel = getattr(zoo, name)
    plan = Plan(registry.bind(declaration(kernel)), "quick", 0, interpreted=True)
    case = next(x for x in map(plan.case, range(20, 99)) if x.num_seqs > 2 and not x.first_slot)
    with oracle.capture(tmp_path) as capture:
        kernel(**oracle.strategies.arguments(kernel, case))
    op, recorded = reopened(capture.paths[0], kernel)
    rng, inputs = Random(0), (plan.op.build(case), op.build(recorded))
    one, other = (op.defined(x, bench_of(op).call(x)) for x in inputs)
    torch.testing.assert_close(one["out"], other["out"], rtol=0, atol=0)
    while smaller := [x for _, x in op.smaller(recorded) if worker.takes(op, x) and x != recorded]:
        recorded = rng.choice(smaller)
        alone, tensors = op.alone(recorded)
        alone = op.case_type.from_json(alone.whole()).opened()
        assert digest(op.assemble(alone, op.select(alone, tensors))) == digest(op.build(recorded))


def test_decayed_sums_are_those_of_the_loop():
    generator = torch.Generator().manual_seed(0)
    decay, terms = torch.rand(2, 13, 3, generator=generator, dtype=torch.float64)
    last, expected = 2.0, []
    for kept, term in zip(decay, terms, strict=True):
        expected.append(last := kept * last + term)
    torch.testing.assert_close(decayed_sums(decay, terms, 2.0), torch.stack(expected))
