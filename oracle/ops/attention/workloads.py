"""What models ask of attention. No torch."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from oracle.core.workloads import Layout, Part, Size, Task, Values, Workload, usual_values

if TYPE_CHECKING:
    from oracle.models.model import Attention
    from oracle.ops.attention.batch import Batch

_TOPK = 2048


def _lay_out(task: Task, sizes: Sequence[Size], topk: int | None = None) -> Layout:
    """Random values average a fault away, so three probes that do not come first."""
    layer, (q_heads, kv_heads) = task.layer, task.layer.heads
    gain = 28.0 if task.cache_dtype == "int8" else 1.0
    features = {"window": layer.window, "softcap": layer.softcap, "scale": layer.scale}
    # Sequences take turns with three contents, in pages of their own, so the reference is cheap.
    case = {**task.paged(sizes), **features, "variety": 3, "k_gain": gain, "v_gain": gain}
    if layer.sinks:
        case["sinks"] = [head % 8 / 2 for head in range(1, q_heads + 1)]
    if layer.alibi:
        case["alibi_slopes"] = [2.0 ** -(8 + head % 8) for head in range(1, q_heads + 1)]
    usual = usual_values(layer.head_size) if layer.cache == "latent" else layer.head_size
    if layer.value_size != usual:
        case["value_size"] = layer.value_size
    if topk:
        case |= {"topk": topk, "unsorted": True}
    lengths = list(zip(case["query_lens"], case["seq_lens"], strict=True))
    reach = min(filter(None, (layer.window, topk, max(case["seq_lens"]))))
    peaks = {"census": 1.0, "needle": 12.0, "ladder": layer.softcap or 8.0, "normal": 1.0}
    lanes = layer.head_size + layer.value_size
    row = layer.head_size if layer.cache == "latent" else kv_heads * lanes
    read = sum(min(total, reach + new - 1) for new, total in lengths) * row * task.cache_itemsize
    pairs = sum(_pairs(total, reach) - _pairs(total - new, reach) for new, total in lengths)
    used = [f"{name} {value:g}" for name, value in features.items() if value]
    return Layout(
        case,
        [{"probe": probe, "peak": peak} for probe, peak in peaks.items()],
        ", ".join([task.heads_in_words, task.pool_in_words, *used]),
        read + sum(case["query_lens"]) * q_heads * lanes * task.itemsize,
        2 * pairs * q_heads * lanes,
    )


def _decode(task: Task, sizes: Sequence[Size], topk: int | None = None) -> Layout:
    """Only the last token of each sequence is new."""
    return _lay_out(task, [Size(size.seqs, 1, size.tokens - 1) for size in sizes], topk)


def _pairs(queries: int, reach: int) -> int:
    """The keys that the first queries of a sequence see, if none sees more than `reach`."""
    rising = min(queries, reach)
    return rising * (rising + 1) // 2 + (queries - rising) * reach


def _staged(batch: Batch, moved: Callable[..., dict]) -> Batch:
    """A batch repeats a few sequences. With those on the device, its pool is filled there."""
    sequences = [x._replace(**moved({"q": x.q, "k": x.k, "v": x.v})) for x in batch.sequences]
    return replace(batch, sequences=sequences)


def _values(layer: Attention) -> Values:
    """A custom mask is the engine's choice, so it is drawn if the layer leaves room for one."""
    local = layer.window or layer.chunk or layer.spans or layer.topk
    return {
        "heads": layer.heads,
        "head_size": layer.head_size,
        "value_size": layer.value_size,
        "scale": layer.scale,
        "causal": layer.causal,
        "window": layer.window,
        "chunk_size": layer.chunk,
        "lookback": 0,
        "spans": layer.spans or None,
        "window_cuts_spans": layer.window_cuts_spans,
        "topk": layer.topk,
        "softcap": layer.softcap,
        "sinks": layer.sinks or None,
        "alibi_slopes": layer.alibi or None,
        **({"mask": None} if local or layer.alibi or not layer.causal else {}),
    }


def _part(does: Callable[[Attention], object]) -> Part:
    def values(layer: Attention) -> Values | None:
        return _values(layer) if does(layer) else None

    return Part("attention", values, "oracle.ops.attention.one_kind:AttentionKind")


_DENSE = _part(lambda layer: layer.cache != "latent" and not layer.topk)
PARTS = {
    "paged_attention": _DENSE,
    "partitioned_decode": _DENSE,
    "write_attention": _part(lambda layer: layer.cache == "own" and not layer.topk),
    "mla_attention": _part(lambda layer: layer.cache == "latent"),
    "sparse_attention": _part(lambda layer: layer.cache != "latent" and layer.topk),
}

_DECODE = Workload(
    "decode",
    ("paged_attention", "write_attention", "partitioned_decode"),
    _decode,
    sizes=(Size(1, 32768), Size(8, 8192), Size(64, 4096), Size(256, 1024)),
    cpu_sizes=(Size(1, 2048), Size(8, 256)),
    latent_ops=("mla_attention",),
    in_sequences=True,
    staged=_staged,
)
WORKLOADS = [
    _DECODE,
    replace(
        _DECODE,
        name="prefill",
        ops=("paged_attention", "write_attention"),
        lay_out=_lay_out,
        sizes=(Size(4, 4096),),
        cpu_sizes=(Size(2, 128),),
        usual_if_latent=False,  # engines do not prefill whole prompts on a latent cache
        takes_cached=True,
    ),
    replace(
        _DECODE,
        name="sparse_decode",
        ops=("sparse_attention",),
        lay_out=functools.partial(_decode, topk=_TOPK),
        latent_ops=(),
    ),
]
