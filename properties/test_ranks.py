"""Split, attend on each rank, all-gather and reorder: that equals attention in one process."""

import pytest

import oracle
from oracle.report.text import finding_text
from oracle.scenarios.ranks import own

SITUATIONS = [
    *("2 ranks", "3 ranks", "4 ranks", "round_robin", "zigzag"),
    *("uneven shards", "a rank without tokens", "a cached prefix"),
]


@pytest.fixture(scope="module")
def report():
    return oracle.check_ranks(own.attention, effort="quick")


def test_attention_on_ranks_equals_one_process(report):
    (kernel,) = report.kernels
    assert report.passed, [*report.errors, *(finding_text(kernel, f) for f in kernel.findings)]


@pytest.mark.parametrize("situation", SITUATIONS)
def test_that_was_judged_with(report, situation):
    assert situation in report.kernels[0].reached
