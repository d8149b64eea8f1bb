"""Our kernels compile for an H100 on any machine, fit in it, and are compiled seldom."""

from types import SimpleNamespace

import pytest
import torch
import triton
from triton.backends.compiler import GPUTarget

from oracle.targets.triton import cache_write, paged_attention, qk_norm

H100_SHARED_BYTES = 227 * 1024


@pytest.fixture
def compiled(monkeypatch):
    """Launches only compile. Their kernels are collected here, each once."""
    kernels, run = {}, triton.JITFunction.run

    def compile_only(self, *args, warmup, **kwargs):
        kernel = run(self, *args, warmup=True, **kwargs)
        kernels[kernel.hash] = kernel

    h100 = SimpleNamespace(
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", 90, 32),
    )
    triton.runtime.driver.set_active(h100)
    monkeypatch.setattr(triton.JITFunction, "run", compile_only)
    return kernels.values()


def call_all(dtype, cache_dtype, head, queries, keys, features, gap=0):
    q = torch.zeros(queries, 10, head + gap, dtype=dtype)[..., :head]
    cache = torch.zeros(4, 24, 2, head + gap, dtype=cache_dtype)[..., :head]
    table, per_head = torch.zeros(1, keys, dtype=torch.int32), torch.zeros(10)
    options = {"softcap": 30.0, "alibi_slopes": per_head, "sinks": per_head} if features else {}
    paged_attention(
        *(q, cache, cache, table, table[0, :1], table[0, :2]),
        out=q,
        lse=torch.zeros(queries, 10),
        scratch=lambda name, shape, dtype: torch.zeros(shape, dtype=dtype),
        max_seq_len=keys,
        max_query_len=queries,
        scale=1,
        window=keys,
        **options,
    )
    cache_write(q[:, :2], q[:, 2:4], cache, cache, torch.zeros(queries, dtype=torch.int64))
    qk_norm(q, q[:, :2], q[0, 0], q[0, 1], eps=1e-6, k_eps=1e-5)


@pytest.mark.parametrize(
    ("dtype", "cache_dtype", "head", "features"),
    [
        (torch.bfloat16, torch.bfloat16, 256, False),
        (torch.float16, torch.float8_e4m3fn, 80, True),
        (torch.float32, torch.float32, 256, True),
    ],
)
def test_a_configuration_needs_five_kernels_that_fit(compiled, dtype, cache_dtype, head, features):
    for queries, keys, gap in [(1, 2, 0), (1, 1000, 0), (16, 16, 16), (33, 4096, 0), (1, 512, 48)]:
        call_all(dtype, cache_dtype, head, queries, keys, features, gap)
    names = sorted(kernel.name for kernel in compiled)
    assert names == ["attend", "attend", "merge_splits", "normalise_both", "write"]
    for kernel in compiled:
        assert kernel.metadata.shared <= H100_SHARED_BYTES
        assert ".v4.b32" in kernel.asm["ptx"], "aligned rows move 16 bytes at a time"
        if kernel.name == "attend":
            assert ("mma" in kernel.asm["ptx"]) == (dtype != torch.float32)
