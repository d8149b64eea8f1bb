"""The kinds of work that can be timed: their cases, and the bytes and FLOPs that they take."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from oracle.core.results import Recipe
from oracle.declare import QUANTISED, UsageError, choose
from oracle.models.model import Attention, Model
from oracle.models.needs import usual_values

MAX_SEQUENCES = 2**16
MAX_TOKENS = 2**24
TOPK = 2048
_SIZE = re.compile(r"(?:(\d{1,9})x)?(\d{1,9})(?:\+(\d{1,9}))?")


class Size(NamedTuple):
    """Sequences of `tokens` each, after `cached` ones."""

    seqs: int
    tokens: int
    cached: int = 0

    @property
    def rows(self) -> int:
        return self.seqs * self.tokens


@dataclass(frozen=True)
class Task:
    """One work on one model at one size. The model has one kind of layer."""

    work: Workload
    model: Model
    size: Size
    dtype: str
    cache_dtype: str
    page_size: int

    @property
    def layer(self) -> Attention:
        return self.model.attention[0]

    @property
    def ops(self) -> Sequence[str]:
        return self.work.ops_of(self.model)

    @property
    def itemsize(self) -> int:
        return 4 if self.dtype == "float32" else 2

    @property
    def cache_itemsize(self) -> int:
        return 1 if self.cache_dtype in QUANTISED else self.itemsize

    @property
    def size_in_words(self) -> str:
        seqs, tokens, cached = self.size
        counted = f"{seqs} x {tokens}" if seqs > 1 or self.work.attends else str(tokens)
        return f"{counted} + {cached}" if cached else counted

    def lay_out(self, *, uneven: bool = False) -> Layout:
        """With `uneven`, a small batch whose lengths end inside pages and tiles."""
        page = self.page_size
        odd = [Size(1, tokens, cached) for tokens, cached in ((1, 0), (page + 1, 0), (131, 0))]
        return self.work.lay_out(self, odd if uneven else [self.size])


class Layout(NamedTuple):
    """A case, the probes to fill it with, and its cost. The last probe is the one that is timed."""

    case: Recipe
    probes: Sequence[Recipe]
    description: str
    bytes: int
    flops: int = 0

    @property
    def cases(self) -> list[Recipe]:
        return [self.case | probe for probe in self.probes]


@dataclass(frozen=True)
class Workload:
    name: str
    ops: tuple[str, ...]
    lay_out: Callable[[Task, Sequence[Size]], Layout]
    sizes: tuple[Size, ...]  # by default, on an accelerator
    cpu_sizes: tuple[Size, ...]
    latent_ops: tuple[str, ...] = ()

    @property
    def attends(self) -> bool:
        return self.lay_out is _attention

    def ops_of(self, model: Model) -> tuple[str, ...]:
        return self.latent_ops if model.attention[0].cache == "latent" else self.ops


def parse(text: str) -> tuple[Workload, Size | None]:
    """`WORK`, `WORK:TOKENS`, `WORK:SEQSxTOKENS`, or for a prefill `WORK:SEQSxTOKENS+CACHED`."""
    name, colon, size = re.sub(r"[\s,]", "", text.lower()).replace("\xd7", "x").partition(":")
    if _SIZE.fullmatch(name):
        raise UsageError(f"--shape {text!r} needs its work, as in decode:{name}")
    work = WORKS[choose("work", name.replace("-", "_"), WORKS)]
    if not colon:
        return work, None
    found = _SIZE.fullmatch(size)
    if not found or (found[3] and work.name != "prefill"):
        raise UsageError(
            f"cannot read the size in --shape {text!r}. Write it as in decode:8x8192,"
            " cache_write:16384 or, with cached tokens, prefill:4x512+7680"
        )
    seqs, tokens, cached = int(found[1] or 1), int(found[2]), int(found[3] or 0)
    if not (1 <= seqs <= MAX_SEQUENCES and 1 <= tokens <= MAX_TOKENS - cached):
        limits = f"1 to {MAX_SEQUENCES:,} sequences of 1 to {MAX_TOKENS:,} tokens"
        raise UsageError(f"--shape {text!r} is outside the limits: {limits}")
    return work, Size(seqs, tokens, cached)


def _paged(task: Task, lengths: Sequence[tuple[int, int]]) -> Recipe:
    return {
        "dtype": task.dtype,
        "cache_dtype": task.cache_dtype,
        "heads": list(task.layer.heads),
        "head_size": task.layer.head_size,
        "page_size": task.page_size,
        "query_lens": [new for new, _ in lengths],
        "seq_lens": [total for _, total in lengths],
        "page_seed": 1,
        **({"k_scale": 0.046875, "v_scale": 0.078125} if task.cache_dtype in QUANTISED else {}),
    }


def _lengths(sizes: Sequence[Size]) -> list[tuple[int, int]]:
    return [(tokens, tokens + cached) for seqs, tokens, cached in sizes for _ in range(seqs)]


def _heads(layer: Attention) -> str:
    return "{}/{} heads of {}".format(*layer.heads, layer.head_size)


def _pool(task: Task) -> str:
    cache = f", {task.cache_dtype} cache" if task.cache_dtype in QUANTISED else ""
    return f"page {task.page_size}, {task.dtype}{cache}"


def _attention(task: Task, sizes: Sequence[Size]) -> Layout:
    """Random values average a fault away, so three probes that do not come first."""
    layer, (q_heads, kv_heads) = task.layer, task.layer.heads
    lengths = _lengths(sizes)
    if task.work.name != "prefill":
        lengths = [(1, total) for _, total in lengths]
    gain = 28.0 if task.cache_dtype == "int8" else 1.0
    features = {"window": layer.window, "softcap": layer.softcap, "scale": layer.scale}
    # Sequences take turns with three contents, in pages of their own, so the reference is cheap.
    case = _paged(task, lengths) | features | {"variety": 3, "k_gain": gain, "v_gain": gain}
    case |= _by_head(layer)
    if layer.cache == "latent" and layer.value_size != usual_values(layer.head_size):
        case["value_size"] = layer.value_size
    reach = layer.window or MAX_TOKENS
    if task.work.name == "sparse_decode":
        case, reach = case | {"topk": TOPK, "unsorted": True}, min(reach, TOPK)
    peaks = {"census": 1.0, "needle": 12.0, "ladder": layer.softcap or 8.0, "normal": 1.0}
    lanes = layer.head_size + layer.value_size
    row = layer.head_size if layer.cache == "latent" else kv_heads * lanes
    read = sum(min(total, reach + new - 1) for new, total in lengths) * row * task.cache_itemsize
    pairs = sum(_pairs(total, reach) - _pairs(total - new, reach) for new, total in lengths)
    words = [_heads(layer), _pool(task), *(f"{k} {v:g}" for k, v in features.items() if v)]
    return Layout(
        case,
        [{"probe": probe, "peak": peak} for probe, peak in peaks.items()],
        ", ".join(words),
        read + sum(new for new, _ in lengths) * q_heads * lanes * task.itemsize,
        2 * pairs * q_heads * lanes,
    )


def _by_head(layer: Attention) -> Recipe:
    """Sinks and ALiBi's slopes, where the layer has them."""
    heads = range(1, layer.heads[0] + 1)
    sinks = {"sinks": [head % 8 / 2 for head in heads]} if layer.sinks else {}
    slopes = [2.0 ** -(8 + head % 8) for head in heads]
    return sinks | ({"alibi_slopes": slopes} if layer.alibi else {})


def _pairs(queries: int, reach: int) -> int:
    """The keys that the first queries of a sequence see, if none sees more than `reach`."""
    rising = min(queries, reach)
    return rising * (rising + 1) // 2 + (queries - rising) * reach


def _write(task: Task, sizes: Sequence[Size]) -> Layout:
    layer, rows = task.layer, sum(size.rows for size in sizes)
    moved = 2 * rows * layer.heads[1] * layer.head_size * (task.itemsize + task.cache_itemsize)
    probes = [{"probe": "ties"}] * (len(sizes) > 1) + [{"probe": "normal"}]
    words = f"{layer.heads[1]} KV heads of {layer.head_size}, {_pool(task)}"
    return Layout(_paged(task, _lengths(sizes)), probes, words, moved)


def _copy(task: Task, sizes: Sequence[Size]) -> Layout:
    """The pages that hold so many tokens, of K."""
    write, pairs = _write(task, sizes), sum(s.seqs * -(-s.tokens // task.page_size) for s in sizes)
    case = {k: v for k, v in _paged(task, [(0, 0)]).items() if not k.endswith("scale")}
    page = task.page_size * task.layer.heads[1] * task.layer.head_size * task.cache_itemsize
    return Layout(case | {"pairs": pairs}, [{}], write.description, 2 * pairs * page)


def _rows(task: Task, sizes: Sequence[Size], lanes: int, words: str, **fields: object) -> Layout:
    """`lanes` of each token are read or written. Some rows are so small that eps matters."""
    rows = sum(size.rows for size in sizes)
    case = {"dtype": task.dtype, "tokens": rows, "exponents": [-11, 3], **fields}
    probes = ("spike", "offset") * (len(sizes) > 1) + ("normal",)
    moved = rows * lanes * task.itemsize
    return Layout(case, [{"probe": probe} for probe in probes], f"{words}, {task.dtype}", moved)


def _qk(task: Task, sizes: Sequence[Size]) -> Layout:
    heads, size = list(task.layer.heads), task.layer.head_size
    return _rows(
        task, sizes, 2 * sum(heads) * size, _heads(task.layer), heads=heads, head_size=size
    )


def _rms(task: Task, sizes: Sequence[Size]) -> Layout:
    width = task.model.hidden_size or 0
    return _rows(task, sizes, 2 * width, f"width {width}", head_size=width)


def _merge(task: Task, sizes: Sequence[Size]) -> Layout:
    heads, size = task.layer.heads[0], task.layer.value_size
    words, fields = f"{heads} heads of {size}", {"heads": [heads] * 2, "head_size": size, "gap": 3}
    return _rows(task, sizes, 3 * heads * size, words, **fields)


def _rope(task: Task, sizes: Sequence[Size]) -> Layout:
    rows, positions = _qk(task, sizes), max(size.tokens for size in sizes)
    table = 4 * positions * task.layer.head_size
    return rows._replace(case=rows.case | {"max_position": positions - 1}, bytes=rows.bytes + table)


def _rope_write(task: Task, sizes: Sequence[Size]) -> Layout:
    """k is read once for both."""
    write, layer = _write(task, sizes), task.layer
    k = sum(size.rows for size in sizes) * layer.heads[1] * layer.head_size * task.itemsize
    return write._replace(
        case=write.case | {"cached_positions": True},
        description=f"{_heads(layer)}, {_pool(task)}",
        bytes=write.bytes + _rope(task, sizes).bytes - k,
    )


def _by_token(op: str, lay_out: Callable[[Task, Sequence[Size]], Layout], tokens: int) -> Workload:
    return Workload(op, (op,), lay_out, (Size(1, tokens),), (Size(1, 512),))


_ATTENTION = ("paged_attention", "write_attention")
_DECODE = Workload(
    "decode",
    (*_ATTENTION, "partitioned_decode"),
    _attention,
    (Size(1, 32768), Size(8, 8192), Size(64, 4096), Size(256, 1024)),
    (Size(1, 2048), Size(8, 256)),
    ("mla_attention",),
)
WORKS = {
    work.name: work
    for work in (
        _DECODE,
        Workload(
            "prefill", _ATTENTION, _attention, (Size(4, 4096),), (Size(2, 128),), ("mla_attention",)
        ),
        replace(_DECODE, name="sparse_decode", ops=("sparse_attention",), latent_ops=()),
        _by_token("cache_write", _write, 16384),
        _by_token("qk_norm", _qk, 16384),
        replace(_by_token("rms_norm", _rms, 16384), latent_ops=("rms_norm",)),
        _by_token("rope", _rope, 16384),
        _by_token("rope_write", _rope_write, 16384),
        replace(_by_token("merge_states", _merge, 4096), latent_ops=("merge_states",)),
        _by_token("copy_pages", _copy, 32768),
    )
}
