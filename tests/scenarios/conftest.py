"""Small searches that share one nursery, and must leave it without workers."""

import contextlib
import time

import psutil
import pytest

from oracle.engine import run, settings
from oracle.engine.nursery import Nursery
from oracle.scenarios.serving import search


@pytest.fixture(scope="package")
def shared_nursery():
    before = set(psutil.Process().children())
    with Nursery() as nursery:
        (zygote,) = set(psutil.Process().children()) - before
        yield nursery, zygote


@pytest.fixture(autouse=True)
def small_searches(shared_nursery, monkeypatch):
    nursery, zygote = shared_nursery
    monkeypatch.setattr(run, "Nursery", lambda *_, **__: contextlib.nullcontext(nursery))
    monkeypatch.setitem(settings.EFFORTS, "standard", settings.Effort(0, 4, 0))
    monkeypatch.setattr(search, "LIVES", 1)
    yield
    deadline = time.monotonic() + 10
    while zygote.children() and time.monotonic() < deadline:
        time.sleep(0.02)
    assert not zygote.children(), "a worker was left behind"
