"""The paged attention kernels that ship in `jax.experimental.pallas.ops`."""

import jax
from jax import Array
from jax import numpy as jnp

from oracle.declare import Unsupported, kernel
from oracle.runtimes import pallas_repair, releases

OPS = "jax.experimental.pallas.ops"
GPU, RAGGED = f"{OPS}.gpu.paged_attention", f"{OPS}.tpu.ragged_paged_attention.kernel"
PAGED = f"{OPS}.tpu.paged_attention"

release = releases.load("jax")
VERSION = release.version
BACKEND = jax.default_backend()

# The TPU kernels want whole vectors of 128 lanes, and a TPU has no float16.
TPU = {
    "framework": "jax",
    "device": "tpu" if BACKEND == "tpu" else "cpu",
    "dtypes": ["bfloat16", "float32"],
    "head_sizes": [128, 256],
    "page_sizes": [16, 32, 64, 128],
}

# So that an adapter's few operations are compiled with its kernel, and not one by one.
one_program = jax.jit(static_argnames=["softcap", "k_scale", "v_scale"])


def widened(table: Array, multiple: int) -> Array:
    """The table with its last column repeated, until `multiple` divides its width."""
    return jnp.pad(table, ((0, 0), (0, -table.shape[1] % multiple)), "edge")


def scaled(q: Array) -> Array:
    """The decode kernels take no scale: their caller applies it."""
    return (q.astype(jnp.float32) * q.shape[-1] ** -0.5).astype(q.dtype)


def token_scales(cache: Array, scale: float) -> Array | None:
    """One scale for each token and head, as the decode kernels take those of an int8 cache."""
    return jnp.full(cache.shape[:-1], scale, jnp.float32) if cache.dtype == jnp.int8 else None


def k_splits(seqs: int, kv_heads: int, blocks: int) -> int:
    """Into how many parts a context is split: about 1,024 programs in all, of a block or more."""
    wanted = min(max(1024 // (seqs * kv_heads), 2), 64, blocks)
    return 1 << (wanted.bit_length() - 1)


def fits_shared_memory(head_size: int, page_size: int, dtype: str) -> bool:
    return head_size * page_size * jnp.dtype(str(dtype)).itemsize <= 2**15


# JAX 0.12 has dropped this kernel.
if BACKEND != "tpu" and release.has(GPU):
    gpu_attention = release.entry("paged_attention", GPU)

    # Triton wants powers of two. Whole blocks of pages are read, the table's padding included,
    # and a masked key weighs 0: 0 x NaN is NaN. Dots in float32 are tf32.
    @kernel(
        "paged_attention",
        framework="jax",
        layout="head_major",
        dtypes=["bfloat16", "float16", "float32"],
        cache_dtypes=["auto", "int8"],
        head_sizes=[32, 64, 128, 256],
        page_sizes=[8, 16, 32, 64],
        supports=fits_shared_memory,
        assumes=["finite_unused_slots"],
        numerics={"operands": "tf32"},
    )
    @one_program
    def gpu_paged_attention(
        q: Array,
        k_cache: Array,
        v_cache: Array,
        block_table: Array,
        seq_lens: Array,
        softcap: float | None,
        k_scale: float,
        v_scale: float,
    ) -> Array:
        kv_heads, _, page_size, head_size = k_cache.shape
        pages = min(128, 2**15 // (head_size * q.dtype.itemsize)) // page_size
        splits = k_splits(len(q), kv_heads, -(-block_table.shape[1] // pages))
        return gpu_attention(
            *(scaled(q), k_cache, v_cache, widened(block_table, splits * pages), seq_lens),
            *(token_scales(k_cache, k_scale), token_scales(v_cache, v_scale)),
            pages_per_compute_block=pages,
            k_splits=splits,
            attn_logits_soft_cap=softcap,
        )


def is_tiled(kv_heads: int, cache_dtype: str) -> bool:
    """`can_be_xla_fully_tiled`, without which the ragged kernel raises "Not implemented"."""
    words, rest = divmod(2 * kv_heads * jnp.dtype(str(cache_dtype)).itemsize, 4)
    return not rest and (words in (1, 2, 4) or words % 8 == 0)


if BACKEND != "gpu":
    tpu_attention = release.entry("paged_attention", PAGED)
    ragged_attention = release.entry("ragged_paged_attention", RAGGED)

    # `_maybe_dequantize` rounds every cache to bfloat16. The mask is added, and NaN survives that.
    @kernel(
        "paged_attention",
        **TPU,
        layout="head_major",
        cache_dtypes=["auto", "int8"],
        assumes=["finite_unused_slots"],
        numerics={"operands": "bfloat16"},
    )
    @one_program
    def tpu_paged_attention(
        q: Array,
        k_cache: Array,
        v_cache: Array,
        block_table: Array,
        seq_lens: Array,
        softcap: float | None,
        k_scale: float,
        v_scale: float,
    ) -> Array:
        caches = [k_cache, v_cache]
        if k_cache.dtype == jnp.int8:  # whose scales are the values of the code 127.5
            quantised = release.function("QuantizedTensor", f"{PAGED}.quantization_utils")
            scales = token_scales(k_cache, 127.5 * k_scale), token_scales(v_cache, 127.5 * v_scale)
            caches = [
                quantised(c, jnp.expand_dims(s, -1)) for c, s in zip(caches, scales, strict=True)
            ]
        return tpu_attention(
            *(scaled(q), *caches, seq_lens, widened(block_table, 2)),
            pages_per_compute_block=2,
            attn_logits_soft_cap=softcap,
        )

    # The window is a mask that is added to the logits of every key.
    @kernel(
        "paged_attention",
        **TPU,
        layout="tpu",
        cache_dtypes=["auto", "float8_e4m3fn", "float8_e5m2", "int8"],
        supports=is_tiled,
        assumes=["finite_outside_window"],
    )
    def tpu_ragged_attention(
        q: Array,
        kv_cache: Array,
        block_table: Array,
        seq_lens: Array,
        query_start: Array,
        num_seqs: int,
        scale: float,
        window: int | None,
        softcap: float | None,
        k_scale: float,
        v_scale: float,
    ) -> Array:
        pallas_repair.apply()
        # Empty sequences at the end are padding. Counted, they leave a copy that nothing waits for.
        starts = query_start.tolist()
        count = jnp.array([starts.index(starts[num_seqs])])
        batch = q, kv_cache, seq_lens, block_table, query_start, count
        validate = release.function("dynamic_validate_inputs", RAGGED)
        try:
            validate(*jax.device_get(batch))
        except ValueError as error:
            raise Unsupported("its `dynamic_validate_inputs` rejects the batch") from error
        return ragged_attention(
            *batch,
            sm_scale=scale,
            sliding_window=window,
            soft_cap=softcap,
            **({"k_scale": k_scale, "v_scale": v_scale} if kv_cache.dtype.itemsize == 1 else {}),
            num_kv_pages_per_block=min(2, block_table.shape[1]),
            num_queries_per_block=8,
        )
