"""What each kind of layer needs of kernels: its parts, and for each the ops that can do it.

An op says which part it does and with which values, in the `workloads.py` beside it. No torch.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

from oracle.core.workloads import PARTS, Values
from oracle.models.model import Attention, Model, Recurrence
from oracle.models.steps import Indexer, Rope


@dataclass(frozen=True)
class Need:
    """One part of a kind of layer. `step` is what the ops of that part are asked about."""

    layer: str
    part: str
    step: object = None
    sizes: str = ""  # in words, where the layer's title does not say them
    unusual: str | None = None  # why no op can be asked
    variant: str = ""  # follows the part's name, where a layer needs the part twice
    mixes: bool = False  # it is how the layer mixes tokens
    optional: bool = False  # one way in which an engine may work. No layer lacks anything without

    @property
    def ops(self) -> dict[str, Values]:
        """The ops that can do it, each with the values that its cases must have."""
        able = {op: x for op, x in PARTS.items() if x.name == self.part and not self.unusual}
        found = {op: part.values(self.step) for op, part in able.items()}
        return {op: values for op, values in found.items() if values is not None}

    @property
    def label(self) -> str:
        return f"{self.part} {self.variant}".strip()

    @property
    def gap(self) -> str | None:
        """What today's ops cannot express."""
        return None if self.ops else self.unusual or f"this form of {self.label}"


def needs(model: Model) -> list[Need]:
    found: list[Need] = []
    for kind in model.attention:
        layer = _title(kind.count if model.counted else None, str(kind))
        found += [*attention(layer, kind), *_selection(layer, kind), *_around(layer, kind)]
    for each in model.recurrences:
        found += _recurrence(_title(each.count if model.counted else None, str(each)), each)
    for norm in model.norms:
        found.append(Need(str(norm), norm.part, norm, unusual=_with("a norm", norm.unusual)))
    return found


def attention(layer: str, kind: Attention) -> Iterator[Need]:
    """Text needs no spans, so a layer that has them needs attention both without and with."""
    gaps = {
        "cross attention": kind.cache == "cross",
        "latent attention without rotary lanes": kind.cache == "latent"
        and kind.value_size == kind.head_size,
        "V heads wider than K's": kind.value_size > kind.head_size,
        "a window, chunks or ALiBi on both sides": not kind.causal
        and (kind.window or kind.chunk or kind.alibi),
        f"attention with {kind.unusual}": kind.unusual,
    }
    gap = next((words for words, found in gaps.items() if found), None)
    kind = replace(kind, topk=None) if kind.compression else kind  # it picks among compressed keys
    text = replace(kind, spans=False, window_cuts_spans=False)
    yield Need(layer, "attention", text, unusual=gap, mixes=True)
    if kind.spans:
        words = "spans that the window cuts" if kind.window_cuts_spans else "spans"
        yield Need(layer, "attention", kind, words, gap, "in images", mixes=True)
    if kind.compression:
        yield Need(layer, "compressed keys", unusual="attention to compressed keys", mixes=True)


def _selection(layer: str, kind: Attention) -> Iterator[Need]:
    if not (indexer := kind.indexer):
        return
    gap, sizes = _with("an indexer", indexer.unusual), str(indexer) * bool(indexer.heads)
    yield Need(layer, "indexer", indexer, sizes, gap, mixes=True)
    if indexer.rope:
        yield from _rotations(layer, "RoPE", _as_a_layer(indexer), "of the indexer")
    if kind.topk:
        yield Need(layer, "top-k", kind.topk, f"k of {kind.topk}", mixes=True)


def _as_a_layer(indexer: Indexer) -> Attention:
    """Its heads share one key, and engines hand RoPE just the lanes that turn."""
    lanes = (indexer.rope and indexer.rope.size) or indexer.head_size
    return Attention((indexer.heads, 1), lanes, lanes, rope=indexer.rope)


def _around(layer: str, kind: Attention) -> Iterator[Need]:
    yield Need(layer, "merge of states", kind, optional=True)
    if kind.writes_cache:
        yield Need(layer, "cache write", kind)
        yield Need(layer, "page copy", kind, optional=True)
    if kind.qk_norm is not False:
        yield Need(layer, "QK norm", kind)
    yield from _rotations(layer, "RoPE", kind)
    fused = ["RoPE with cache write"] * kind.writes_cache
    fused += ["QK norm with RoPE"] * (kind.qk_norm is not False and not kind.rope_first)
    for part in fused:
        yield from (replace(each, optional=True) for each in _rotations(layer, part, kind))


def _rotations(layer: str, part: str, kind: Attention, variant: str = "") -> Iterator[Need]:
    """Text has one axis, so a layer with three needs RoPE both without them and with."""
    if not (rope := kind.rope):
        return
    text = Rope(rope.size, rope.last, rope.interleaved)
    yield Need(layer, part, replace(kind, rope=text), str(text), variant=variant)
    if rope != text:
        yield Need(layer, part, kind, str(rope), rope.unusual, "on three axes")


def _recurrence(layer: str, kind: Recurrence) -> Iterator[Need]:
    for step in dict.fromkeys(kind.steps):
        gap = _with(f"a {step.part}", step.unusual)
        yield Need(layer, step.part, step, str(step), gap, mixes=True)
    if not kind.whole:
        yield Need(layer, "recurrence", unusual="recurrent state of this kind", mixes=True)


def _with(noun: str, unusual: str | None) -> str | None:
    return unusual and f"{noun} with {unusual}"


def _title(count: int | None, words: str) -> str:
    return f"{count} layer{'s' * (count > 1)} of {words}" if count else f"layers of {words}"


def goal(values: Values) -> str:
    """What a report lists as reached, once a case with these values has been judged."""
    shown = {name: value for name, value in values.items() if value and name != "causal"}
    shown = {name: round(x, 6) if type(x) is float else x for name, x in shown.items()}
    words = [name if value is True else f"{name} {value}" for name, value in shown.items()]
    words += ["no causal mask"] * (values.get("causal") is False)
    return f"the model's {' and '.join(words) or 'layers'}"
