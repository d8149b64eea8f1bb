"""The `cuda` target's launchers, which need no GPU to compile and to refuse."""

import importlib

import pytest
import torch

import oracle
from oracle.declare import UsageError
from tests.skips import NO_NVRTC

pytest.importorskip("cuda.bindings", reason=NO_NVRTC)
cuda = importlib.import_module("oracle.targets.cuda")


def zeros(*shape, dtype=torch.bfloat16):
    return torch.zeros(shape, dtype=dtype)


DECODE = {
    "q": zeros(2, 4, 64),
    "k_cache": zeros(3, 16, 2, 64),
    "v_cache": zeros(3, 16, 2, 64),
    "block_table": zeros(2, 1, dtype=torch.int32),
    "seq_lens": zeros(2, dtype=torch.int32),
    "out": zeros(2, 4, 64),
    "scale": 1.0,
}
PACKED = {"k_cache": zeros(3, 2, 8, 16, 8), "v_cache": zeros(3, 2, 64, 16)}
SUMS = zeros(2, 4, 1, dtype=torch.float32)
WRITE = {"key": zeros(2, 2, 64), "value": zeros(2, 2, 64), "slots": torch.arange(2)}
NORM = {"q": DECODE["q"], "k": WRITE["key"], "q_weight": zeros(64), "k_weight": zeros(64)}
MLA = {"q": zeros(2, 4, 576), "kv_cache": zeros(3, 16, 576), "out": zeros(2, 4, 512)}
DELTA = {
    **{"q": WRITE["key"], "k": WRITE["key"], "v": DECODE["q"], "out": DECODE["out"]},
    **{"beta": zeros(2, 4), "log_decay": torch.zeros(2, 4), "scale": 1.0},
    **{"state": torch.zeros(3, 4, 64, 64), "state_slots": DECODE["seq_lens"]},
}
CALLS = {
    "delta_rule": DELTA,
    "mla_attention": {k: v for k, v in DECODE.items() if k not in PACKED}
    | MLA
    | {"max_seq_len": 9},
    "paged_attention": DECODE | {"max_seq_len": 16},
    "paged_attention_v1": DECODE | PACKED,
    "paged_attention_v2": {
        **DECODE,
        **PACKED,
        **{"exp_sums": SUMS, "max_logits": SUMS, "tmp_output": zeros(2, 4, 1, 64)},
    },
    "cache_write": WRITE | dict.fromkeys(PACKED, DECODE["k_cache"]),
    "cache_write_x_packed": WRITE | PACKED,
    "copy_pages": {"source": zeros(3, 8), "target": zeros(5, 8), "pairs": torch.tensor([[0, 1]])},
    "qk_norm": NORM | {"eps": 1e-6, "k_eps": 1e-6},
    "top_k": {
        **{"scores": zeros(2, 9), "lengths": DECODE["seq_lens"], "k": 4},
        "out": zeros(2, 4, dtype=torch.int32),
    },
}


@pytest.mark.parametrize("name", cuda.__all__)
def test_each_kernel_compiles_and_fits_its_launcher(name):
    with pytest.warns(UserWarning, match="compiled, and not run"):
        getattr(cuda, name)(**CALLS[name])


@pytest.mark.parametrize(
    ("name", "change", "complaint"),
    [
        ("paged_attention", {"q": zeros(2, 4, 64).float()}, "q must be bfloat16 or float16"),
        ("paged_attention", {"q": zeros(2, 3, 64)}, "2 KV heads do not divide 3"),
        ("paged_attention", {"q": zeros(2, 4, 128)[..., ::2]}, "last axis of q"),
        ("paged_attention", {"seq_lens": torch.arange(2)}, "seq_lens must be int32, not int64"),
        ("paged_attention", {"window": 0}, "window must be None or at least 1"),
        ("paged_attention", {"sinks": torch.zeros(2)}, r"sinks must have the shape \[4\]"),
        ("paged_attention", {"lse": torch.zeros(2, 8)[:, :4]}, "lse must be contiguous"),
        ("paged_attention", {"query_start": DECODE["seq_lens"]}, r"query_start .* shape \[3\]"),
        ("mla_attention", {"out": zeros(2, 4, 640)}, "out must have 1 to 576 lanes"),
        ("delta_rule", {"state": torch.zeros(3, 4, 64, 32)}, "state must have the shape"),
        ("delta_rule", dict.fromkeys("qk", zeros(2, 3, 64)), "3 heads of k do not divide 4"),
        ("top_k", {"k": 0}, "k must be at least 1, not 0"),
        ("top_k", {"k": 5}, r"out must have the shape \[2, 5\]"),
        ("paged_attention", PACKED, "v_cache must have the shape"),
        ("paged_attention_v1", {"k_cache": DECODE["k_cache"]}, r"\[3, 2, 8, 16, 8\]"),
        ("paged_attention_v2", {"partition_size": 24}, "whole pages of 16"),
        ("paged_attention_v2", {"tmp_output": zeros(2, 4, 2, 64)}, "tmp_output must have"),
        ("cache_write", {"value": zeros(1, 2, 64)}, "value must have the shape"),
        ("cache_write", {"slots": torch.arange(2).int()}, "slots must be int64"),
        ("copy_pages", {"target": zeros(5, 4)}, "pages of one shape and dtype"),
        ("qk_norm", {"k_weight": zeros(32)}, "k_weight must have the shape"),
    ],
)
def test_a_tensor_that_would_be_misread_is_refused(name, change, complaint):
    with pytest.raises(UsageError, match=complaint):
        getattr(cuda, name)(**CALLS[name] | change)


@pytest.mark.parametrize("seqs", [1, 8, 64, 256])
def test_a_plan_fills_the_card_and_keeps_to_its_scratch(seqs):
    choose, resident = cuda.plan.choose_plan, 1056
    team, partitions, _ = choose(8 * seqs, 2**18 // seqs, resident, 1000)
    assert 8 * seqs * team * partitions > 0.9 * resident
    assert choose(8 * seqs, 2**24, resident, 3).partitions == 3


@pytest.mark.parametrize("stored", [torch.bfloat16, torch.float8_e4m3fn])
def test_several_queries_of_a_sequence_compile_the_prefill(stored):
    caches = dict.fromkeys(PACKED, zeros(3, 16, 2, 64, dtype=stored))
    starts = torch.tensor([0, 2, 2], dtype=torch.int32)
    with pytest.warns(UserWarning, match="prefill got no CUDA tensor"):
        cuda.paged_attention(**CALLS["paged_attention"] | caches, query_start=starts)


@pytest.mark.parametrize("group", [1, 4, 7, 71, 128, 200])
@pytest.mark.parametrize("queries", [1, 4, 4096])
def test_a_jobs_rows_fit_its_tile_and_a_long_prefill_wastes_few(group, queries):
    tokens, heads = cuda.hopper.tiling.choose_rows(128, group, queries)
    assert group % heads == 0
    assert (120 if queries == 4096 else 1) <= tokens * heads <= 128


@pytest.mark.parametrize(
    ("jobs", "least", "most"), [(1, 32, 64), (16, 8, 8), (128, 1, 1), (4096, 1, 1)]
)
def test_keys_are_partitioned_only_to_fill_the_card(jobs, least, most):
    assert least <= cuda.hopper.tiling.choose_partitions(jobs, 128, 132) <= most


@pytest.mark.skipif(torch.cuda.is_available(), reason="a GPU would run it")
def test_without_a_gpu_the_check_says_compiled_only():
    (kernel,) = oracle.check("cuda:copy_pages", effort="quick", jobs=1).kernels
    assert (kernel.mode, kernel.compiled_for) == ("compiled only", ["sm_80", "sm_90"])
    assert not kernel.findings
