"""What each kind of layer needs of a kernel: an op, and values for its axes and features.

Each op says which part of a layer it does, in the `workloads.py` beside it. No torch.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field

from oracle.core import workloads
from oracle.core.workloads import usual_values
from oracle.models.model import Attention, Model
from oracle.models.steps import Norm, Rope

# By the field of a case. None is off, and True is on with values that are drawn.
Values = dict[str, bool | int | float | str | tuple[int, int] | None]


def ops_for(part: str, form: str | None = None) -> tuple[str, ...]:
    """The ops that do this part of a layer, in this form or in any."""
    doing = {op: each for op, each in workloads.PARTS.items() if each.name == part}
    return tuple(op for op, each in doing.items() if form in (None, *each.forms))


PARTS = {part.name: ops_for(part.name) for part in workloads.PARTS.values()}
# Ways in which an engine may do a part. No layer lacks anything without them.
OPTIONAL = ("merge of states", "page copy", "RoPE with cache write")


@dataclass(frozen=True)
class Need:
    """One part of a kind of layer. Without `ops`, `gap` says what today's ops cannot express."""

    layer: str
    part: str
    ops: tuple[str, ...] = ()
    values: Values = field(default_factory=dict)
    gap: str | None = None
    mixes: bool = False  # it is how the layer mixes tokens: attention or recurrence


def needs(model: Model) -> list[Need]:
    found: list[Need] = []
    for kind in model.attention:
        layer = _title(kind.count if model.counted else None, str(kind))
        found += [*attention(layer, kind), *_around_attention(layer, kind)]
    for each in model.recurrences:
        layer = _title(each.count if model.counted else None, str(each))
        found.append(Need(layer, "recurrence", gap="recurrent state", mixes=True))
    for norm in model.norms:
        if norm == Norm(norm.width):
            found.append(
                _need(str(norm), "RMS norm", {"head_size": norm.width} if norm.width else {})
            )
        else:
            found.append(Need(str(norm), "RMS norm", gap="such a norm"))
    return found


def attention(layer: str, kind: Attention) -> Iterator[Need]:
    latent, sparse = kind.cache == "latent", kind.topk and not kind.compression
    gaps = {
        "cross attention": kind.cache == "cross",
        "attention in chunks": kind.chunk,
        "sparse latent attention": latent and sparse,
        "latent attention without rotary lanes": latent and kind.value_size == kind.head_size,
        "V heads of another size than K's": not latent and kind.value_size != kind.head_size,
        "a window or ALiBi on both sides": not kind.causal and (kind.window or kind.alibi),
        f"attention with {kind.unusual}": kind.unusual,
    }
    if gap := next((words for words, found in gaps.items() if found), None):
        yield Need(layer, "attention", gap=gap, mixes=True)
        return
    values: Values = {
        **_sizes(kind),
        "scale": kind.scale,
        "causal": kind.causal,
        "window": kind.window,
        "softcap": kind.softcap,
        "sinks": kind.sinks or None,
        "alibi_slopes": kind.alibi or None,
    }
    if latent:
        usual = kind.value_size == usual_values(kind.head_size)
        values["value_size"] = None if usual else kind.value_size
    form = "sparse" if sparse else kind.cache if kind.cache in ("own", "latent") else "read only"
    yield Need(layer, "attention", ops_for("attention", form), values, mixes=True)
    if kind.compression:
        yield Need(layer, "compressed keys", gap="attention to compressed keys", mixes=True)


def _around_attention(layer: str, kind: Attention) -> Iterator[Need]:
    sizes = _sizes(kind)
    plain = kind.cache == "own" and kind.value_size == kind.head_size
    yield _need(layer, "merge of states", {**sizes, "head_size": kind.value_size})
    if plain:
        yield from (_need(layer, part, sizes) for part in ("cache write", "page copy"))
    elif kind.writes_cache:
        yield Need(layer, "cache write", gap="a cache other than K and V of one size")
    if rope := kind.rope:
        yield _need(layer, "RoPE", _rotation(kind, rope))
        if plain and not rope.last:
            yield _need(layer, "RoPE with cache write", _rotation(kind, rope))
    if rope and (rope.sections or rope.axis_map or rope.unusual):
        yield Need(layer, "mRoPE", gap="positions on three axes, as images have")
    if kind.qk_norm is not False:
        yield _need(layer, "QK norm", sizes)


def _rotation(kind: Attention, rope: Rope) -> Values:
    """Where a head's last lanes turn, engines hand the kernel just those."""
    if rope.size is None:
        return _sizes(kind)
    head_size = rope.size if rope.last else kind.head_size
    factor = rope.size / head_size
    if int(head_size * factor) < rope.size:  # the quotient was rounded down
        factor = (rope.size + 0.5) / head_size
    return {"heads": kind.heads, "head_size": head_size, "rotary_factor": factor}


def _sizes(kind: Attention) -> Values:
    return {"heads": kind.heads, "head_size": kind.head_size}


def _need(layer: str, part: str, values: Values) -> Need:
    return Need(layer, part, PARTS[part], values)


def _title(count: int | None, words: str) -> str:
    return f"{count} layer{'s' * (count > 1)} of {words}" if count else f"layers of {words}"


def goal(values: Values) -> str:
    """What a report lists as reached, once a case with these values has been judged."""
    shown = {name: value for name, value in values.items() if value and name != "causal"}
    shown = {name: round(x, 6) if type(x) is float else x for name, x in shown.items()}
    words = [name if value is True else f"{name} {value}" for name, value in shown.items()]
    words += ["no causal mask"] * (values.get("causal") is False)
    return f"the model's {' and '.join(words) or 'layers'}"
