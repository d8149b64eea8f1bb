"""Without a GPU a launcher hears of an H100, and what needs more is refused."""

import pytest
import torch
import triton
import triton.language as tl
from triton.experimental import gluon
from triton.language.extra.cuda import gdc_wait

from oracle.declare import Unsupported
from oracle.runtimes.frameworks import Torch, has_accelerator
from oracle.runtimes.interpreters import watch


@triton.jit
def fill(x, value):
    gdc_wait()
    tl.extra.cuda.gdc_launch_dependents()
    tl.store(x, value)


def test_a_launcher_that_asks_about_the_device_runs():
    x, driver, side = torch.zeros(1), triton.runtime.driver.active, torch.cuda.Stream()
    with watch({"x": x}), torch.cuda.device(x.device), torch.cuda.stream(side):
        side.wait_stream(torch.cuda.current_stream())
        card = torch.cuda.get_device_properties(torch.cuda.current_device())
        fill[(1,)](x, card.multi_processor_count, launch_pdl=True)
        torch.cuda.synchronize()
    assert x.item() == driver.utils.get_device_properties(0)["multiprocessor_count"] == 132
    assert (torch.cuda.get_device_capability(x.device), driver.get_current_target().arch) == (
        (9, 0),
        90,
    )


def test_the_stand_in_is_no_hardware():
    assert not has_accelerator()
    assert not torch.cuda.is_available()
    assert Torch(None).device == "cpu"
    assert Torch("cuda").missing()


def test_a_targets_own_stand_in_wins(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: (8, 0))
    assert torch.cuda.get_device_capability() == (8, 0)


@gluon.jit
def in_gluon(x):
    pass


@triton.jit
def reads_the_clock(x):
    tl.store(x, tl.extra.cuda.globaltimer())


def asserts(x):
    assert x.is_contiguous() and x.is_cuda


def raises(x):
    if x.device.type != "cuda":
        raise ValueError("wrong device")


@pytest.mark.parametrize(
    "launcher",
    [
        lambda x: in_gluon[(1,)](x),
        lambda x: reads_the_clock[(1,)](x),
        lambda x: x.cuda(),
        lambda x: torch.empty(1, device="cuda"),
        lambda x: torch.empty(1, pin_memory=True),
        lambda x: torch.cuda.CUDAGraph(),
        lambda x: torch.cuda.get_device_properties(0).uuid,
        lambda x: fill[(1,)](x, 1.0).n_regs,
        lambda x: triton.testing.do_bench(lambda: None),
        asserts,
        raises,
    ],
)
def test_what_needs_a_gpu_is_refused(launcher):
    x = torch.zeros(1)
    with pytest.raises(Unsupported, match="run on a GPU"), watch({"x": x}):
        launcher(x)


def test_any_other_error_is_still_the_kernels():
    x = torch.zeros(1)
    with pytest.raises(AssertionError), watch({"x": x}):
        if not x.is_cuda:
            assert len(x) == 2
