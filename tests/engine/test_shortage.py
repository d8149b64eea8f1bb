"""A right kernel is not blamed when other processes fill the memory."""

from types import SimpleNamespace

import pytest
import torch

from oracle.core.results import Outcome
from oracle.engine.worker import shortage

GIB = 2**30


@pytest.mark.parametrize(
    ("gained", "on_the_gpu", "counted"),
    [(GIB, GIB, 0), (9 * GIB, 0, 0), (9 * GIB, 5 * GIB, 5 * GIB), (0, 5 * GIB, 0)],
    ids=["a workspace", "compiled variants", "a leak", "held from the start"],
)
def test_only_a_large_gain_on_the_gpu_counts(gained, on_the_gpu, counted, monkeypatch):
    card = SimpleNamespace(total_memory=80 * GIB)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: card)
    monkeypatch.setattr(torch.cuda, "memory_allocated", lambda: on_the_gpu)
    runner = SimpleNamespace(device=torch.device("cuda"), gained=lambda: gained)
    assert shortage.large_gain(runner) == counted


@pytest.mark.parametrize(("room", "kind"), [(True, "exception"), (False, "")])
def test_a_failed_request_is_the_kernels_own_only_if_there_was_room(room, kind, monkeypatch):
    monkeypatch.setattr(shortage, "has_room", lambda _: room)
    outcome = shortage.confirmed(lambda: Outcome("out of memory", "full", "exception"), None)
    assert (outcome.status, outcome.kind) == ("out of memory", kind)
