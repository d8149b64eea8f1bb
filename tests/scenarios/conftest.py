"""Small searches that share one fork server, and must leave it without workers."""

import contextlib
import time

import psutil
import pytest

from oracle.engine import run, settings
from oracle.engine.fork_server import ForkServer
from oracle.scenarios.serving import machine, search


@pytest.fixture(scope="package")
def shared_fork_server():
    before = set(psutil.Process().children())
    with ForkServer() as fork_server:
        (zygote,) = set(psutil.Process().children()) - before
        yield fork_server, zygote


@pytest.fixture(autouse=True)
def small_searches(shared_fork_server, monkeypatch):
    fork_server, zygote = shared_fork_server
    monkeypatch.setattr(run, "ForkServer", lambda *_, **__: contextlib.nullcontext(fork_server))
    monkeypatch.setitem(settings.EFFORTS, "standard", settings.Effort(0, 4, 0))
    monkeypatch.setattr(search, "LIVES", 1)
    yield
    deadline = time.monotonic() + 10
    while zygote.children() and time.monotonic() < deadline:
        time.sleep(0.02)
    assert not zygote.children(), "a worker was left behind"


@pytest.fixture
def only_the_tour(monkeypatch):
    monkeypatch.setattr(machine, "lives", lambda *_: [])
