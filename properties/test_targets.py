"""Our own kernels keep every law, on the cases that Hypothesis draws."""

import importlib
from contextlib import ExitStack
from functools import cache

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import oracle
from oracle.core.results import MATCHES, REPEATED, SECOND_CALL

pytest.importorskip("triton")
triton = importlib.import_module("oracle.targets.triton")

ON_GPU = torch.cuda.is_available()
EVERY_OP = [MATCHES, SECOND_CALL, REPEATED, "alone against batched"]
EVERY_OP += ["stream order", "graph replay"] if ON_GPU else []
LAWS = {
    "paged_attention": [*EVERY_OP, "pages moved", "chunked against whole"],
    "cache_write": EVERY_OP,
    "qk_norm": EVERY_OP,
}
pytestmark = pytest.mark.gpu if ON_GPU else pytest.mark.interpreted


@pytest.fixture(scope="module")
def harness_of():
    with ExitStack() as stack:
        yield cache(lambda op: stack.enter_context(oracle.Harness(f"triton:{op}")))


@pytest.mark.parametrize(("op", "law"), [(op, law) for op in LAWS for law in LAWS[op]])
@settings(max_examples=6)
@given(data=st.data())
def test_triton_keeps_the_law(harness_of, op, law, data):
    case = data.draw(oracle.strategies.cases(getattr(triton, op), interpreted=not ON_GPU))
    harness_of(op).check(case, law)


@pytest.mark.parametrize("op", LAWS)
def test_no_law_is_left_out(harness_of, op):
    assert set(harness_of(op).laws) == set(LAWS[op])
