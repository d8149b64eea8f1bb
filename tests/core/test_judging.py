"""The comparisons, and the draws that feed them."""

import math
from random import Random

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import oracle
from oracle.core.compare import same_bits, within
from oracle.core.expectations import Nearest, Within
from oracle.core.formats import FORMATS, Precision
from oracle.core.sizes import edgy, fewer, sublists, utmost
from oracle.core.stream import Stream
from oracle.core.violation import Violation
from oracle.declare import declaration


def wide(*values):
    return torch.tensor(values, dtype=torch.float64)


def test_the_worst_error_is_reported_as_a_share_of_its_bound():
    assert within("x", wide(1.5, 2, -math.inf), wide(1, 2, -math.inf), wide(2, 0, 1)).share == 0.25


@pytest.mark.parametrize(
    ("got", "bound"), [(math.nan, math.inf), (math.inf, 1e300), (1.5, 0.4), (1.5, math.nan)]
)
def test_nan_and_errors_past_the_bound_never_match(got, bound):
    with pytest.raises(Violation):
        within("x", wide(got), wide(1), wide(bound))


def test_infinity_is_right_only_where_the_result_does_not_fit_its_dtype():
    out = {"out": torch.tensor([math.inf], dtype=torch.float16)}
    Within(wide(98304), wide(240)).check("out", out)
    for value in (60000, -98304):
        with pytest.raises(Violation):
            Within(wide(value), wide(240)).check("out", out)


def test_a_bound_wider_than_its_values_tells_nothing():
    assert within("x", wide(1), wide(1), wide(0.5)).informative
    assert not within("x", wide(1), wide(1), wide(2)).informative


def test_a_copy_keeps_the_sign_of_zero():
    with pytest.raises(Violation):
        same_bits("x", torch.tensor([0.0]), torch.tensor([-0.0]))


@pytest.mark.parametrize(
    ("exact", "dtype", "right", "wrong"),
    [
        (2.5, torch.int8, [2, 3], [1, 4]),
        (2.5001, torch.int8, [3], [2]),
        (-1000, torch.int8, [-128], [-127, 24]),
        (17, torch.float8_e4m3fn, [16, 18], [15, 20]),
        (math.inf, torch.float8_e4m3fn, [448], [416, math.nan]),
        (1e6, torch.float8_e5m2, [57344], [math.inf]),
    ],
)
def test_a_quantised_value_must_be_a_nearest_one(exact, dtype, right, wrong):
    for value in right:
        assert Nearest(wide(exact)).check("x", {"x": torch.tensor([value]).to(dtype)}).informative
    for value in wrong:
        with pytest.raises(Violation):
            Nearest(wide(exact)).check("x", {"x": torch.tensor([value]).to(dtype)})


def test_tf32_coarsens_float32_and_leaves_16_bits_alone():
    numerics = {"operands": "tf32"}
    assert Precision.of("float32", numerics).weights == FORMATS["tf32"]
    assert Precision.of("bfloat16", numerics) == Precision.of("bfloat16", {})


def test_a_stream_is_standard_normal_and_depends_on_its_keys_alone():
    sample = Stream(1, "a").normal(100_000)
    assert abs(sample.mean()) < 0.02 and abs(sample.std() - 1) < 0.02
    assert torch.equal(sample, Stream(1, "a").normal(100_000))
    assert not torch.equal(sample, Stream(1, "b").normal(100_000))


@given(st.randoms(use_true_random=False), st.integers(1, 10**6), st.integers(0, 10**6))
def test_drawn_counts_stay_in_range(rng, least, extra):
    assert least <= edgy(rng, least + extra, least, [48]) <= least + extra
    assert 1 <= utmost(rng, least) <= least


def test_drawn_counts_reach_each_side_of_every_power_of_two_and_page():
    rng = Random(0)
    drawn = {edgy(rng, 1100, 1, [48]) for _ in range(3000)}
    assert {edge + side for edge in (2, 16, 48, 96, 256, 512, 1024) for side in (-1, 0, 1)} <= drawn


@given(st.integers(1, 10**6), st.integers(0, 10**6))
def test_shrinking_a_count_ends_at_a_threshold_exactly(threshold, extra):
    count = threshold + extra
    while smaller := [option for option in fewer(count) if option >= threshold]:
        count = smaller[0]
    assert count == threshold


@given(st.integers(2, 100))
def test_sublists_are_shorter_and_never_empty(count):
    assert {0 < len(part) < count for part in sublists(range(count))} == {True}


def test_a_declared_function_stays_callable_and_takes_any_spelling_of_a_dtype():
    import ml_dtypes
    import numpy as np

    def add(q, k=1):
        return q + k

    spellings = [torch.bfloat16, ml_dtypes.bfloat16, np.float16, np.dtype("float32"), "bf16"]
    one, other = oracle.kernel("qk_norm", dtypes=spellings)(add), oracle.kernel("rope")(add)
    assert (one(2), one.__name__) == (3, "add")
    assert declaration(one).options.dtypes == ("bfloat16", "float16", "float32")
    assert (declaration(one).op, declaration(other).op) == ("qk_norm", "rope")


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"atol": 0.1}, "unknown option"),
        ({"heads": [(6, 4)]}, "do not divide"),
        ({"heads": [8]}, "pairs"),
        ({"head_sizes": []}, "empty"),
        ({"page_sizes": [16.5]}, "page_sizes"),
        ({"assumes": ["finite_slots"]}, "finite_unused_slots"),
        ({"numerics": {"sum": "bfloat16"}}, "'sums'"),
        ({"lse_base": 10}, "or 2"),
        ({"supports": True}, "a function"),
    ],
)
def test_a_bad_option_is_named(options, words):
    with pytest.raises(oracle.UsageError, match=words):
        oracle.kernel("paged_attention", **options)
