"""A fault that leaves a Pallas kernel's results right is still a finding."""

import pytest

import oracle

pytest.importorskip("jax")

RACY = """
import jax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

import oracle


def copy(source, target, done):
    dma = pltpu.make_async_copy(source, target, done)
    dma.start()
    target[0] = 0 * target[0]
    dma.wait()


@jax.jit
def through_vmem(x):
    hbm, like = pl.BlockSpec(memory_space=pl.ANY), jax.ShapeDtypeStruct(x.shape, x.dtype)
    return pl.pallas_call(copy, like, in_specs=[hbm], scratch_shapes=[pltpu.SemaphoreType.DMA])(x)


@oracle.kernel("tpu_page_size", framework="jax", device="cpu")
def page_size(max_model_len):
    through_vmem(jax.numpy.ones((8, 128)))
    power = 1 << (max_model_len - 1).bit_length()
    return 16 if max_model_len > 8192 else min(max(power // 16, 16), 256)
"""


@pytest.mark.interpreted
def test_a_race_is_reported_with_both_lines(tmp_path):
    (tmp_path / "racy.py").write_text(RACY)
    report = oracle.check(str(tmp_path / "racy.py"), effort="quick", fail_fast=True, jobs=1)
    [kernel] = report.kernels
    [finding] = kernel.findings
    assert (kernel.mode, finding.cause) == ("interpreted", "race")
    assert "write of VMEM at racy.py:11 races with the write at racy.py:12" in finding.headline
