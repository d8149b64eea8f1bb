"""Our Triton kernels compile without a GPU, fit the chips they are cut for, and compile seldom."""

import re
from types import SimpleNamespace

import pytest
import torch
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget

from oracle.targets import triton as ours
from oracle.targets.triton import common, tiling

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
CHIPS = {
    80: common.Chip(108, 163 * 1024, overlaps_launches=False),
    89: common.Chip(58, 99 * 1024, overlaps_launches=False),
    90: common.Chip(132, 227 * 1024, overlaps_launches=True),
}


@pytest.fixture
def compiled(monkeypatch, arch):
    """Launches only compile. Their kernels are collected here, each once, and must fit."""
    kernels, run = {}, triton.JITFunction.run

    def compile_only(self, *args, warmup, **kwargs):
        kernel = run(self, *args, warmup=True, **kwargs)
        assert kernel.metadata.shared <= CHIPS[arch].shared_bytes
        kernels[kernel.hash] = kernel

    card = SimpleNamespace(
        get_current_device=lambda: arch,  # Triton keeps kernels by device
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", arch, 32),
    )
    triton.runtime.driver.set_active(card)
    monkeypatch.setattr(triton.JITFunction, "run", compile_only)
    for module in (common, tiling):
        monkeypatch.setattr(module, "chip_of", lambda device: CHIPS[arch])
    return kernels.values()


def attend(queries, keys, head=128, dtype=BF16, cache_dtype=BF16, gap=0, values=None, **features):
    q = torch.zeros(queries, 32, head + gap, dtype=dtype)[..., :head]
    cache = torch.zeros(4, 16, 8, head + gap, dtype=cache_dtype)[..., :head]
    table = torch.zeros(1, keys, dtype=torch.int32)
    caches = [cache[:, :, 0]] if values else [cache, cache]
    (ours.mla_attention if values else ours.paged_attention)(
        *(q, *caches, table, table[0, :1], table[0, :2]),
        out=q[..., :values],
        lse=torch.zeros(queries, 32),
        scratch=lambda name, shape, dtype: torch.zeros(shape, dtype=dtype),
        max_seq_len=keys,
        max_query_len=queries,
        scale=0.1,
        window=keys,
        **features,
    )


@pytest.mark.parametrize("arch", [80, 90])
def test_any_lengths_and_strides_need_four_kernels_with_pipelined_loads(compiled, arch):
    for queries, keys, gap in [(1, 2, 0), (1, 1000, 8), (16, 16, 16), (33, 999, 0), (1, 9999, 48)]:
        attend(queries, keys, gap=gap)
    assert sorted(kernel.name for kernel in compiled) == ["attend"] * 2 + ["merge_splits"] * 2
    decode, prefill = (kernel.asm["ptx"] for kernel in compiled if kernel.name == "attend")
    assert "mma.sync" in decode
    assert ("wgmma" if arch == 90 else "mma.sync") in prefill
    for ptx in (decode, prefill):
        assert "cp.async.cg" in ptx, "K and V move 16 bytes at a time, ahead of their use"
        assert ("griddepcontrol.wait" in ptx) == (arch == 90)


@pytest.mark.parametrize(
    ("arch", "batch"),
    [
        (90, {"queries": 64, "head": 256}),
        (90, {"queries": 4, "head": 576, "values": 512}),
        (80, {"queries": 1, "head": 576, "values": 512}),
        (89, {"queries": 64, "head": 256, "cache_dtype": torch.float8_e4m3fn}),
        (80, {"queries": 1, "head": 80, "dtype": FP16, "cache_dtype": torch.int8, "softcap": 9.0}),
    ],
)
def test_wide_heads_and_small_formats_fit(compiled, arch, batch):
    attend(keys=64, **batch)
    assert ["mma" in kernel.asm["ptx"] for kernel in compiled] == [True]


@pytest.mark.parametrize("arch", [90])
def test_float32_needs_one_kernel_and_no_tensor_core(compiled, arch):
    per_head = torch.zeros(32)
    for queries, gap in [(1, 0), (64, 1)]:
        attend(queries, 64, 64, FP32, FP32, gap, alibi_slopes=per_head, sinks=per_head)
    assert ["mma" in kernel.asm["ptx"] for kernel in compiled] == [False]


@pytest.mark.parametrize("arch", [80, 90])
def test_the_other_kernels_compile_once_and_move_16_bytes_at_a_time(compiled, arch):
    for tokens, gap in [(1, 0), (16, 16)]:
        q = torch.zeros(tokens, 4, 128 + gap, dtype=BF16)[..., :128]
        cache, lse = torch.zeros(3, 16, 4, 128, dtype=BF16), torch.zeros(tokens, 4)
        index, cos_sin = torch.zeros(tokens, dtype=torch.int64), torch.zeros(9, 128)
        ours.cache_write(q, q, cache, cache, index)
        ours.qk_norm(q, q, q[0, 0], q[0, 1], eps=1e-6, k_eps=1e-5)
        ours.merge_states(q, lse, q, lse, out=q, lse=lse)
        ours.rope_write(q, q, q, index, cos_sin, cache, cache, index)
        ours.copy_pages(cache, cache, index.repeat(2).view(-1, 2))
    names = ["write", "normalise_both", "merge_two", "rotate_both", "copy"]
    assert [kernel.name for kernel in compiled] == names
    for kernel in compiled:
        assert "st.global.v4.b32" in kernel.asm["ptx"]
        assert "ld.global.b16" not in kernel.asm["ptx"]


def test_a_masked_load_without_other_starts_from_zero():
    """The interpreter relies on this, which Triton does not promise."""

    @triton.jit
    def load(x, n):
        tl.store(x, tl.load(x, mask=n > 0))

    source = triton.compiler.ASTSource(load, {"x": "*fp32", "n": "i32"})
    ptx = triton.compile(source, target=GPUTarget("cuda", 90, 32)).asm["ptx"]
    assert re.search(r"mov\.u32 (%r\d+), 0x0;\s+@%p\d+ ld\.global\.b32 \{ \1 \}", ptx)
