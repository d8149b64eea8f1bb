"""Keys that speak of attention, and that a family's classes pass over without a word."""

from __future__ import annotations

import re
from collections import Counter

from oracle.declare import UsageError
from oracle.models.config import Config
from oracle.models.model import Model

# What a key may speak of, and the field of `Attention` that would show a switch of that name.
_TOPICS = {
    "sink": "sinks",
    "alibi": "alibi",
    "window(_size)?$": "window",
    "(attn|attention).*softcap": "softcap",
    "attention_chunk": "chunk",
    "index_topk$|sparse_attention": "topk",
    "compress_ratio": "compression",
    "head_dim|(kv|key_value|attention)_heads|kv_lora|kv_shared|layer_(types|pattern)": None,
    "pre_attn_scalar|attention_multiplier": None,
}
_NOT_OF_TEXT = re.compile(r"vision|visual|audio|image|video|mtp|nextn")


def refuse_unread(config: Config, source: str, model: Model, family: str) -> None:
    """Raise if a key that `source` never mentions says other than the model that was built.

    The hub's configs keep the keys of their makers' own code, and those usually agree with it.
    """
    for key, value in config.items():
        topic = next((each for each in _TOPICS if re.search(each, key)), None)
        if not topic or not value or _NOT_OF_TEXT.search(key) or re.search(rf"\b{key}\b", source):
            continue
        if not _agrees(value, _TOPICS[topic], model):
            raise UsageError(
                f"it has {key} = {value!r:.40}, which transformers' {family} does not read, so"
                " the model that it builds may be another. Remove the key if it means nothing"
            )


def _agrees(value: object, field: str | None, model: Model) -> bool:
    layers = model.attention
    if value is True:
        return any(getattr(each, field) for each in layers) if field else False
    if isinstance(value, list):  # the kind of each layer
        counts = [each.count for each in layers] + [each.count for each in model.recurrences]
        return sorted(Counter(map(str, value)).values()) == sorted(counts)
    if not isinstance(value, int | float):
        return False
    windows = {each.window + step for each in layers if each.window for step in (0, -1)}
    if field == "window":  # some count the query itself, and some do not
        return value in windows or value >= (model.max_len or 2**31)
    if field:
        return value in windows or any(value == getattr(each, field) for each in layers)
    scales = {each.scale or each.head_size**-0.5 for each in layers}
    sizes = {
        n for x in layers for n in (*x.heads, x.head_size, x.value_size, x.rope and x.rope.size)
    }
    return value in {*sizes, *scales, *(round(scale**-2) for scale in scales)}
