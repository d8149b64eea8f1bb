"""Attention meets, by plan, a batch that has grown and drafts that lie across an edge."""

import pytest

from oracle.core.laws import in_succession
from oracle.core.paged.placement import place
from oracle.engine.worker.plan import Plan
from oracle.engine.worker.schedule import BOUNDARY_CASES
from oracle.tools.zoo.attention import ATTENTION
from tests.explain.planting import bench_for


@pytest.fixture(scope="module")
def plan():
    return Plan(bench_for(ATTENTION, {}).op, "quick", 0, interpreted=False)


def test_a_second_call_follows_a_much_shorter_one_with_the_same_shapes(plan):
    grown = [calls for n in range(100) if len(calls := in_succession(plan.op, plan.case(n))) == 3]
    assert len(grown) > 25
    for early, case, _ in grown:
        early.validate()
        before, now = place(early), place(case)
        assert early.max_seq_len < case.max_seq_len
        assert sorted(early.query_lens) == sorted(case.query_lens)
        assert (before.table.shape, before.num_pages) == (now.table.shape, now.num_pages)
    assert any(early.max_seq_len <= 128 < 256 < case.max_seq_len for early, case, _ in grown)


def test_drafts_lie_across_each_edge_in_the_boundary_cases(plan):
    cases = [plan.case(index) for index in range(BOUNDARY_CASES)]
    assert {(4, 2**n + 1) for n in range(5, 10)} <= {x for case in cases for x in case.lengths}
    assert {case.probe for case in cases if case.max_seq_len > 256} == {"census"}
