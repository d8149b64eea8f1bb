"""What `oracle check --target pallas` does not reach here: jit, buckets and the GPU's kernels."""

import functools
import importlib

import numpy as np
import pytest

import oracle
from oracle.runtimes import pallas_interpreter
from tests.support import first_violation

jax = pytest.importorskip("jax")
gpu = importlib.import_module("oracle.targets.pallas.gpu")
tpu = importlib.import_module("oracle.targets.pallas.tpu")
pytestmark = [
    pytest.mark.interpreted,
    pytest.mark.skipif(jax.default_backend() != "cpu", reason="for a machine without a card"),
]


def normal(*shape, seed=0):
    return jax.device_put(np.random.default_rng(seed).normal(size=shape).astype("bfloat16"))


def int32(values):
    return jax.device_put(np.array(values, np.int32))


def ragged(news, totals, page_size=24, heads=(6, 2)):
    width = -(-max(totals) // page_size)
    pages = np.random.default_rng(0).permutation(len(totals) * width)
    return {
        "q": normal(sum(news), heads[0], 80),
        "kv_cache": normal(len(pages), page_size, 2 * heads[1], 128, seed=1),
        "block_table": int32(pages.reshape(-1, width)),
        "seq_lens": int32(totals),
        "query_start": int32(np.cumsum([0, *news])),
        "scale": 0.2,
    }


def attend(**batch):
    return tpu.tpu_attention(**batch, num_seqs_tensor=int32([len(batch["seq_lens"])]))


@pytest.mark.parametrize("name", gpu.__all__)
def test_a_gpu_kernel_passes_its_first_cases_interpreted(name):
    assert first_violation(getattr(gpu, name), cases=3) is None


@pytest.mark.parametrize(
    ("name", "pages"),
    [*((name, 5) for name in gpu.__all__), ("gpu_decode", 2**20), ("gpu_cache_write", 2**20)],
)
def test_a_gpu_kernel_lowers_for_a_card(name, pages, monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    q, k, gate = normal(3, 6, 80), normal(3, 2, 80), normal(3, 6).astype("float32")
    cache = jax.ShapeDtypeStruct((pages, 24, 2, 80), "float8_e4m3fn")
    state = normal(4, 6, 80, 80), int32([0, -1, 2]), int32([1, 1, 0]) > 0
    arrays, scalars = {
        "gpu_decode": ((q, cache, cache, int32([[0]] * 3), int32([1] * 3)), {"scale": 1.0}),
        "gpu_cache_write": ((k, k, cache, cache, int32([0, 1, 2])), {}),
        "gpu_delta_rule": ((k, k, q, gate, gate, *state), {"scale": 1.0, "l2norm": True}),
        "gpu_qk_norm": ((q, k, normal(80), normal(80)), {"eps": 1e-6, "k_eps": 1e-6}),
    }[name]
    card = jax.sharding.AbstractDevice("NVIDIA H100 80GB HBM3", 1, "cuda")
    with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), (), abstract_device=card)):
        traced = jax.jit(functools.partial(getattr(gpu, name), **scalars)).trace(*arrays)
        assert "triton" in traced.lower(lowering_platforms=("cuda",)).as_text()


def test_gpu_decode_under_jit_takes_shapes_that_are_no_buckets():
    batch = ragged([1, 1, 1], [200, 1, 49])
    cache = batch.pop("kv_cache")[..., :80]
    del batch["query_start"]
    batch |= {"k_cache": cache[:, :, ::2], "v_cache": cache[:, :, 1::2], "window": 150}
    oracle.verify("paged_attention", jax.jit(gpu.gpu_decode)(**batch), **batch)


def test_tpu_attention_under_jit_takes_shapes_that_are_no_buckets():
    batch = ragged([1, 0, 30, 2], [300, 0, 140, 2]) | {"window": 135, "softcap": 2.0}
    oracle.verify("paged_attention", jax.jit(attend)(**batch), layout="tpu", **batch)


def test_tpu_attention_runs_in_the_plain_interpreter_as_under_torch_xla():
    batch = ragged([1, 3], [150, 20])
    with pallas_interpreter.plain():
        lowered = jax.jit(attend).lower(**batch)
    assert "python_cpu_callback" not in lowered.as_text()
    oracle.verify("paged_attention", lowered.compile()(**batch), layout="tpu", **batch)


def test_other_lengths_pages_groups_and_features_compile_nothing(monkeypatch):
    attend(**ragged([1], [5]))
    batch = ragged([7, 1, 2], [9, 130, 40], page_size=16, heads=(8, 2))
    batch |= {"window": 33, "softcap": 5.0}
    monkeypatch.delattr(tpu.attention, "tpu_call")  # which a new trace would need
    oracle.verify("paged_attention", attend(**batch), layout="tpu", **batch)


@pytest.mark.parametrize("pages", [2**17, 2**17 + 1, 2**18, 2**18 + 1])
def test_no_pool_has_an_offset_that_wraps(pages):
    pool = jax.eval_shape(gpu.pool.addressable, jax.ShapeDtypeStruct((pages, 16, 8, 128), "int8"))
    assert pool.size <= 2**31 or pool.size * pool.dtype.itemsize > 2**32


@pytest.mark.parametrize("dtype", ["int8", "float8_e4m3fn"])
def test_a_pool_of_words_gives_the_same_bits_as_one_of_codes(dtype, monkeypatch):
    def write_and_attend():
        jax.clear_caches()
        empty = (normal(3, 4, 2, 80, seed=seed).astype(dtype) for seed in (1, 2))
        new = (9 * normal(3, 2, 80, seed=seed) for seed in (3, 4))
        k, v = gpu.gpu_cache_write(*new, *empty, int32([9, -1, 0]))
        out = gpu.gpu_decode(normal(1, 4, 80), k, v, int32([[2, 0]]), int32([7]), scale=0.01)
        return [np.asarray(x).tobytes() for x in (k, v, out)]

    as_codes = write_and_attend()
    monkeypatch.setattr(gpu.pool, "WRAPPING_SIZES", range(2**32))
    assert write_and_attend() == as_codes


@pytest.mark.parametrize("step", [gpu.gpu_delta_rule, tpu.tpu_delta_rule])
def test_a_delta_step_of_nothing_but_padding_leaves_the_pool(step):
    x, gate, pool = normal(2, 2, 16), -abs(normal(2, 2)).astype("float32"), normal(3, 2, 16, 16)
    _, after = step(x, x, x, -gate, gate, pool, int32([-1, -1]), gate[0] < 0, scale=1.0)
    assert (after == pool).all()


def test_gpu_decode_names_shapes_that_do_not_fit():
    cache, one = normal(1, 16, 2, 64), int32([1])
    with pytest.raises(oracle.UsageError, match=r"q \(1, 3, 64\).*whole groups"):
        gpu.gpu_decode(normal(1, 3, 64), cache, cache, one[None], one, scale=1.0)


@pytest.mark.parametrize("heads", [6, 32])
def test_the_delta_step_lowers_for_a_tpu(heads, monkeypatch):
    monkeypatch.setattr(tpu.common, "ON_TPU", True)
    k, v, gate = normal(3, 2, 128), normal(3, heads, 64), normal(3, heads).astype("float32")
    state = normal(4, heads, 64, 128), int32([0, -1, 2]), int32([1, 1, 0]) > 0
    chip = jax.sharding.AbstractDevice("TPU v6 lite", 1, "tpu")
    with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), (), abstract_device=chip)):
        traced = jax.jit(tpu.tpu_delta_rule).trace(k, k, v, gate, gate, *state, scale=1.0)
        assert "tpu_custom_call" in traced.lower(lowering_platforms=("tpu",)).as_text()
