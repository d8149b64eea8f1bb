"""OpenVINO's CPU plugin: the op `PagedAttentionExtension`, and block copies."""

import contextlib
import ctypes
import functools
import resource
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from oracle.declare import kernel
from oracle.runtimes import releases

sys.modules.setdefault("openvino.tools.ovc", None)  # type: ignore[arg-type]  # it sends telemetry
release = releases.load("openvino")
VERSION = release.version
attention_op = release.function("_PagedAttentionExtension", "openvino.op")
if TYPE_CHECKING:
    import openvino as ov
else:
    ov = sys.modules["openvino"]
opset = sys.modules["openvino.opset13"]

CORE = ov.Core()
HAS_BF16 = "BF16" in CORE.get_property("CPU", "OPTIMIZATION_CAPABILITIES")  # AVX-512 or AMX
TYPES = {
    torch.float32: ov.Type.f32,
    torch.bfloat16: ov.Type.bf16,
    torch.float16: ov.Type.f16,
    torch.int32: ov.Type.i32,
    torch.uint8: ov.Type.u8,
}
PAGE = 32  # the plugin refuses any other
M_PERTURB = -6  # of glibc's mallopt
BITS = torch.tensor([1, 2, 4, 8, 16, 32, 64, -128], dtype=torch.int8)

# A tensor that shares memory has no strides. A prefill zeroes the rest of V's last page, and
# weighs the keys left of the window by 0.
CONTRACT: dict[str, Any] = {
    "device": "cpu",
    "layout": "hnd",
    "dtypes": ["float32", "bfloat16"] if HAS_BF16 else ["float32"],
    "page_sizes": [PAGE],
    "assumes": ["dense_inputs", "scratch_page_tail", "finite_outside_window"],
}


class Signature(NamedTuple):
    """What a compiled model is specific to."""

    dtype: torch.dtype
    cache_dtype: torch.dtype
    q_heads: int
    kv_heads: int
    k_size: int
    v_size: int
    alibi: bool
    sinks: bool


def shared(tensor: Tensor) -> ov.Tensor:
    """The same memory as an OpenVINO tensor."""
    raw = tensor.view(torch.int16 if tensor.dtype == torch.bfloat16 else tensor.dtype).numpy()
    return ov.Tensor(raw, ov.Shape(tensor.shape), TYPES[tensor.dtype])


@functools.lru_cache(maxsize=32)
def request(of: Signature) -> ov.InferRequest:
    """A model of the one op. Of its 28 inputs, those for cache eviction and sparsity are off."""
    real, f32, i32 = TYPES[of.dtype], ov.Type.f32, ov.Type.i32
    widths = of.q_heads * of.k_size, of.kv_heads * of.k_size, of.kv_heads * of.v_size
    rows = [(real, [-1, width]) for width in widths]
    kinds = [*rows, *[(ov.Type.dynamic, [-1] * 4)] * 2, *[(i32, [-1])] * 4, (f32, []), (i32, [])]
    kinds += [(f32, [of.q_heads * of.alibi]), (i32, []), (f32, [1, of.q_heads * of.sinks, 1, 1])]
    parameters = [opset.parameter(ov.PartialShape(shape), kind) for kind, shape in kinds]

    def off(dtype: type, *shapes: int | tuple[int, ...]) -> list[ov.Node]:
        return [opset.constant(np.zeros(shape, dtype)) for shape in shapes]

    inputs = [*parameters[:13], *off(np.int32, 0, 0, 0), *off(np.float32, 0, 0)]
    inputs += [*off(np.int32, (), ()), parameters[13], *off(np.int32, (), 0, 0, 0, 0)]
    inputs += [*off(np.uint8, 0), *off(np.int32, 0)]
    node = attention_op([each.output(0) for each in inputs])
    for cache, size in (("k", of.k_size), ("v", of.v_size)):
        node.get_rt_info()[f"num_{cache}_heads"] = of.kv_heads
        node.get_rt_info()[f"{cache}_head_size"] = size
    settings = {
        "INFERENCE_PRECISION_HINT": real,
        "KV_CACHE_PRECISION": TYPES[of.cache_dtype],
        "INFERENCE_NUM_THREADS": torch.get_num_threads(),
        "ENABLE_CPU_PINNING": False,
    }
    model = CORE.compile_model(ov.Model([node.output(0)], parameters), "CPU", settings)
    return model.create_infer_request()


@contextlib.contextmanager
def room_for(cache: Tensor) -> Iterator[None]:
    """The plugin reserves as much memory as an input has, which it never touches.

    A worker limits and poisons what a kernel allocates, so for a big pool both are switched off.
    """
    limits = resource.getrlimit(resource.RLIMIT_DATA)
    try:
        if cache.nbytes >= 2**24:
            resource.setrlimit(resource.RLIMIT_DATA, (limits[1], limits[1]))
            ctypes.CDLL(None).mallopt(M_PERTURB, 0)
            np.empty(cache.nbytes, np.uint8)  # where this raises, the plugin would say nothing
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, limits)


def is_served(dtype: str, cache_dtype: str) -> bool:
    return dtype in ("float32", cache_dtype)


@kernel(
    "write_attention",
    **CONTRACT,
    cache_dtypes=["auto", "float16"],
    supports=is_served,
)
def paged_attention(
    q: Tensor,
    key: Tensor,
    value: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    past_lens: Tensor,
    subsequence_begins: Tensor,
    block_indices: Tensor,
    block_indices_begins: Tensor,
    max_context_len: int,
    scale: float,
    window: int | None,
    alibi_slopes: Tensor | None,
    sinks: Tensor | None,
    out: Tensor,
) -> None:
    """Store the new keys and values, then attend."""
    features = alibi_slopes is not None, sinks is not None
    sizes = q.shape[1], key.shape[1], key.shape[2], value.shape[2]
    call = request(Signature(q.dtype, k_cache.dtype, *sizes, *features))
    slopes, sinks = (torch.empty(0) if each is None else each for each in (alibi_slopes, sinks))
    window_size, longest = torch.tensor([window or 0, max_context_len], dtype=torch.int32)
    inputs = [q.flatten(1), key.flatten(1), value.flatten(1), k_cache, v_cache, past_lens]
    inputs += [subsequence_begins, block_indices, block_indices_begins, torch.tensor(scale)]
    inputs += [window_size, slopes, longest, sinks.view(1, len(sinks), 1, 1)]
    for index, each in enumerate(inputs):
        call.set_input_tensor(index, shared(each))
    call.set_output_tensor(0, shared(out.flatten(1)))
    with room_for(k_cache):
        call.infer(share_outputs=True)


# The plugin quantises each lane of K over a page, and each row of V, from its least to its greatest
# value. That loses nothing here, so the bound stays tight: see `key_bits` and `pinned_values`.
@kernel(
    "write_attention",
    **CONTRACT | {"assumes": [*CONTRACT["assumes"], "small_pool"]},
    cache_dtypes=["int8"],
    head_sizes=[8, 10, 16, 32],
    heads=[(1, 1), (2, 2), (4, 2), (5, 1), (8, 1)],
    numerics={"operands": "tf32"},
)
def u8_attention(
    q: Tensor,
    key: Tensor,
    value: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    past_lens: Tensor,
    subsequence_begins: Tensor,
    block_indices: Tensor,
    block_indices_begins: Tensor,
    max_context_len: int,
    scale: float,
    window: int | None,
    sinks: Tensor | None,
) -> Tensor:
    """The default cache, of uint8 codes, made from an int8 one and turned back into it."""
    size = q.shape[2]
    k_codes = 255 * key_bits(k_cache).flatten(2).byte()
    k_ranges = torch.tensor([1 / 255, 0]).repeat_interleave(8 * size)
    k_pages = with_ranges(k_ranges, k_codes).unflatten(2, (PAGE + 8, -1))
    v_pages = with_ranges(torch.tensor([1 / 4, 128]), (4 * pinned_values(v_cache) + 128).byte())
    rows = (q[..., None] * BITS).flatten(2), key_bits(key), pinned_values(value)
    q, key, value = [each.to(q.dtype) for each in rows]
    out = q.new_empty(*q.shape[:2], 8 * size)
    paged_attention(
        *(q, key, value, k_pages, v_pages),
        *(past_lens, subsequence_begins, block_indices, block_indices_begins, max_context_len),
        *(scale, window, None, sinks, out),
    )
    k_ranges = k_pages[:, :, :8].flatten(2).view(torch.float32).view(*k_pages.shape[:2], 2, -1)
    k_bits = decoded(k_pages[:, :, 8:], *k_ranges.split(1, 2))
    k_cache.copy_((k_bits.unflatten(3, (size, 8)) * BITS).sum(4).round())
    v_ranges = v_pages[..., :8].contiguous().view(torch.float32)
    v_cache.copy_((4 * decoded(v_pages[..., 8 : 8 + size], *v_ranges.split(1, 3))).round())
    return 4 * out[..., :size]


def key_bits(key: Tensor) -> Tensor:
    """Each whole number as eight lanes of 0 or 1: a lane of two values is stored exactly."""
    return (key.to(torch.int8)[..., None] & BITS != 0).flatten(-2).float()


def pinned_values(value: Tensor) -> Tensor:
    """In quarters, and as wide as K: the further lanes stretch each row over just 256 codes."""
    pins = torch.tensor([-128.0, 127.0]).repeat(*value.shape[:-1], 7 * value.shape[-1] // 2)
    return torch.cat([value.float(), pins], -1) / 4


def with_ranges(ranges: Tensor, codes: Tensor) -> Tensor:
    """Scales and zero points, in float32, come before the codes that they apply to."""
    return torch.cat([ranges.view(torch.uint8).expand(*codes.shape[:-1], -1), codes], -1)


def decoded(codes: Tensor, scale: Tensor, zero: Tensor) -> Tensor:
    return (codes - zero) * scale


@kernel(
    "copy_pages",
    device="cpu",
    layout="hnd",
    dtypes=["float32", "bfloat16", "float16"],
    assumes=["dense_inputs"],
)
def copy_blocks(source: Tensor, target: Tensor, pairs: Tensor) -> None:
    """`copy_to` between regions of interest, as vLLM's OpenVINO backend copies and swaps."""

    def block(cache: ov.Tensor, page: int) -> ov.Tensor:
        return ov.Tensor(cache, [page, 0, 0, 0], [page + 1, *source.shape[1:]])

    sources, targets = shared(source), shared(target)
    for i, j in pairs.tolist():
        block(sources, i).copy_to(block(targets, j))
