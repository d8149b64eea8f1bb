"""A pass has put each promise to the test, or says that it could not."""

import pytest

ADAPTER = """
import oracle
from tests.support import paged

SMALL = dict(dtypes=["bfloat16"], head_sizes=[32], heads=[(1, 1)], page_sizes=[16], device="cpu")

@oracle.kernel("paged_attention", **SMALL, {options})
def attend(q, k_cache, v_cache, block_table, seq_lens):
    return paged(q, k_cache, v_cache, block_table, seq_lens)[0]
"""


@pytest.fixture
def checked(search, tmp_path):
    def check(options):
        (tmp_path / "mine.py").write_text(ADAPTER.format(options=options))
        return search(str(tmp_path / "mine.py"), shard="1/50").kernels[0]

    return check


def test_a_promise_that_the_plan_does_not_test_gets_cases_of_its_own(checked):
    kernel = checked('promises=["page_invariant"]')
    assert (kernel.verdict, "pages moved" in kernel.laws) == ("pass", False)


def test_a_promise_that_no_case_tests_is_no_pass(checked):
    kernel = checked('promises=["batch_invariant"], supports=lambda num_seqs: num_seqs > 1')
    assert kernel.verdict == "incomplete"
    assert kernel.reason == "no case was judged with a test of the promise batch_invariant"


def test_a_promise_that_no_law_can_test_here_is_listed_as_untested(checked):
    kernel = checked('promises=["deterministic", "graph_safe", "chunk_invariant"]')
    assert kernel.verdict == "pass"
    assert {"graph_safe", "chunk_invariant"} <= {*kernel.untested}
    assert "deterministic" not in kernel.untested
