"""A model that is described by hand: a config that names no family, and so has only plain keys."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator
from dataclasses import replace

from oracle.declare import UsageError, unknown
from oracle.models.config import MAX_LAYERS, MAX_LEN, Config, number, size
from oracle.models.model import Attention, Model, Recurrence, grouped
from oracle.models.steps import Norm, Rope

_LAYERS = (
    *("decoder_layers", "num_decoder_layers", "num_hidden_layers"),
    *("num_layers", "n_layers", "n_layer"),
)
_Q_HEADS = ("decoder_attention_heads", "num_attention_heads", "num_heads", "n_heads", "n_head")
_KV_HEADS = ("num_key_value_heads", "num_kv_heads", "n_kv_heads", "n_head_kv", "kv_n_heads")
_HEAD_SIZE = ("head_dim", "attention_head_dim", "kv_channels", "d_kv")
_WIDTH = ("hidden_size", "d_model", "n_embd", "n_embed", "dim")
_WINDOW = ("sliding_window", "sliding_window_size", "attention_window_size", "window_size")
_UNDERSTOOD = {
    *(*_LAYERS, *_Q_HEADS, *_KV_HEADS, *_HEAD_SIZE, *_WINDOW),
    *("attn_config", "attn_type", "multi_query_attention", "v_head_dim", "alibi", "sinks"),
    *("kv_lora_rank", "q_lora_rank", "qk_rope_head_dim", "qk_nope_head_dim"),
    *("layer_types", "full_attention_interval", "sliding_window_pattern", "max_window_layers"),
    *("use_sliding_window", "attn_logit_softcapping", "attn_logit_softcap"),
    *("query_pre_attn_scalar", "attention_multiplier", "encoder_layers", "encoder_attention_heads"),
}
_OF_ATTENTION = re.compile(
    r"att(entio)?n|head|layers|layer_|window|kv|sink|swa|index|compress|hybrid|mamba|linear|block_t"
)
_HARMLESS = re.compile(r"drop|bias$|norm|eps|fp32|impl|lm_head|query_key_layer_scaling|^output_")
_RECURRENT = ("linear_attention", "mamba", "conv", "recurrent")
_KINDS = ("full_attention", "sliding_attention", *_RECURRENT)


def describe(config: Config, name: str) -> Model:
    """A size that the config leaves out is 0."""
    inner = config.get("attn_config")
    config = {**config, **inner} if isinstance(inner, dict) else config
    for key, value in config.items():
        strange = _OF_ATTENTION.search(key) and not _HARMLESS.search(key)
        if value and strange and key not in _UNDERSTOOD:
            raise UsageError(f"{key} is not understood without a model_type that transformers has")
    full, kinds = _attention(config), list(_kinds(config))
    window = size(config, *(key for key in _WINDOW if config.get(key)))
    window = window if config.get("use_sliding_window", True) else None
    layers = {"full_attention": full, "sliding_attention": replace(full, window=window)}
    width = size(config, *_WIDTH)
    return Model(
        name=name,
        attention=grouped(layers[kind] for kind in kinds if kind in layers),
        recurrences=tuple(Recurrence(x, kinds.count(x)) for x in _RECURRENT if x in kinds),
        hidden_size=width,
        norms=(Norm(width or 0),),
        max_len=size(config, *MAX_LEN),
        counted=bool(size(config, *_LAYERS) or config.get("layer_types")),
    )


def _attention(config: Config) -> Attention:
    q_heads, width = size(config, *_Q_HEADS) or 0, size(config, *_WIDTH) or 0
    split = width // q_heads if q_heads and width % q_heads == 0 else 0
    head_size = size(config, *_HEAD_SIZE) or split
    divisor = number(config, "query_pre_attn_scalar")
    layer = Attention(
        heads=(q_heads, _kv_heads(config) or 0),
        head_size=head_size,
        value_size=size(config, "v_head_dim") or head_size,
        scale=divisor**-0.5 if divisor else number(config, "attention_multiplier"),
        softcap=number(config, "attn_logit_softcapping") or number(config, "attn_logit_softcap"),
        sinks=bool(config.get("sinks")),
        alibi=bool(config.get("alibi")) or config.get("position_embedding_type") == "alibi",
    )
    if rank := size(config, "kv_lora_rank"):
        rotary = size(config, "qk_rope_head_dim") if config.get("qk_rope_head_dim") else None
        unrotated = size(config, "qk_nope_head_dim")
        return replace(
            layer,
            cache="latent",
            heads=(q_heads, 1),
            head_size=rank + (rotary or 0),
            value_size=rank,
            scale=layer.scale or (unrotated and (unrotated + (rotary or 0)) ** -0.5),
            rope=Rope(rotary, last=True) if rotary else None,
            qk_norm=False,
        )
    usual = math.isclose((layer.scale or 0) ** 2 * head_size, 1, rel_tol=1e-6)
    return replace(layer, scale=None) if usual else layer


def _kv_heads(config: Config) -> int | None:
    if config.get("multi_query") and not config.get("new_decoder_architecture"):
        return size(config, "n_head_kv") or 1
    if config.get("attn_type") == "multiquery_attention":
        return 1
    if config.get("multi_query_attention"):
        return size(config, "multi_query_group_num")
    return size(config, *_KV_HEADS, *_Q_HEADS)


def _kinds(config: Config) -> Iterator[str]:
    """The kind of each layer. Without a count of layers, just enough to have each kind."""
    if isinstance(listed := config.get("layer_types"), list):
        for kind in listed:
            if kind not in _KINDS:
                raise UsageError(f"layer_types: {unknown('kind of layer', kind, _KINDS)}")
        yield from listed
        return
    interval = size(config, "full_attention_interval") or 1
    period = int(number(config, "sliding_window_pattern") or 0)
    first = int(number(config, "max_window_layers") or 0)  # so many layers have no window
    count = size(config, *_LAYERS) or max(interval, period, first + 1)
    if count > MAX_LAYERS:
        raise UsageError(f"it has {count:,} layers, and the limit is {MAX_LAYERS:,}")
    for place in range(1, count + 1):
        if place % interval:
            yield "linear_attention"
        elif place <= first or (period and place % period == 0):
            yield "full_attention"
        else:
            yield "sliding_attention"
