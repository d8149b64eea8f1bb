"""A kernel that is compiled for each window and cap lists the values that it is to get."""

import pytest

import oracle
from tests.support import plan_of


def test_only_the_listed_windows_and_caps_are_drawn():
    declare = oracle.kernel("paged_attention", windows=[5, 128], softcaps=[50])
    plan = plan_of(declare(lambda q, window, softcap: q))
    cases = [plan.case(index) for index in range(100)]
    assert {case.window for case in cases} == {None, 5, 128}
    assert {case.softcap for case in cases} == {None, 50}


@pytest.mark.parametrize("option", ["windows", "softcaps"])
def test_a_window_or_a_cap_of_0_is_refused(option):
    with pytest.raises(ValueError, match=option):
        oracle.kernel("paged_attention", **{option: [0]})
