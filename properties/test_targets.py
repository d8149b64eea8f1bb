"""Each of our kernels keeps every law of its op, on small cases that Hypothesis draws.

The kernels come from the targets and the laws from the registry, so new ones join by themselves.
"""

import importlib
import importlib.util
from contextlib import ExitStack
from functools import lru_cache

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import oracle
from oracle.core import registry
from oracle.declare import declaration
from oracle.engine.discovery import kernels_of
from oracle.engine.fork_server import ForkServer
from oracle.engine.worker.plan import Plan

ON_GPU = torch.cuda.is_available()
NEEDS = {"triton": "triton", "pallas": "jax", "cuda": "cuda"}


def kernels(target):
    module = importlib.import_module(f"oracle.targets.{target}")
    return {name: getattr(module, name) for name in kernels_of(module)[1]}


def on_gpu(target, kernel):
    return target == "cuda" or (ON_GPU and declaration(kernel).options.device in (None, "cuda"))


def laws(target, kernel):
    op = registry.bind(declaration(kernel), "cuda" if on_gpu(target, kernel) else "cpu")
    return list(Plan(op, "quick", 0, interpreted=op.device == "cpu").weights)


def every_law():
    for target, package in NEEDS.items():
        reason = "no GPU" if target == "cuda" and not ON_GPU else None
        if reason or not importlib.util.find_spec(package):
            skip = pytest.mark.skip(reason=reason or f"needs {package}")
            yield pytest.param(target, "", "", marks=[skip, *[pytest.mark.gpu] * bool(reason)])
            continue
        for name, kernel in kernels(target).items():
            mark = pytest.mark.gpu if on_gpu(target, kernel) else pytest.mark.interpreted
            yield from (pytest.param(target, name, law, marks=mark) for law in laws(target, kernel))


@pytest.fixture(scope="module")
def harness_of():
    """A kernel's laws come one after another and share its worker, which the next kernel ends."""
    with ForkServer() as fork_server, ExitStack() as stack:

        @lru_cache(maxsize=1)
        def harness(kernel):
            stack.close()
            return stack.enter_context(oracle.Harness(kernel, fork_server))

        yield harness


@pytest.mark.parametrize(("target", "name", "law"), list(every_law()))
@settings(max_examples=2)
@given(data=st.data())
def test_the_kernel_keeps_the_law(harness_of, target, name, law, data):
    kernel, harness = kernels(target)[name], harness_of(f"{target}:{name}")
    assert set(harness.laws) == set(laws(target, kernel))
    harness.check(data.draw(oracle.strategies.cases(kernel, interpreted=True)), law)
