"""What a Hugging Face config.json says about a model's KV cache and its attention."""

from __future__ import annotations

import contextlib
import json
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

from oracle.declare import DTYPES, MAX_HEAD_SIZE, MAX_HEADS, UsageError, choose, dtype_name

Config = Mapping[str, Any]
Facts = TypeVar("Facts")

MAX_CONFIG_BYTES = 16 * 2**20

# Each fact under the names that model families give it, the most specific first.
_DECODER = ("thinker_config", "text_config", "llm_config", "language_config", "decoder")
_LAYERS = (
    "decoder_layers",
    "num_decoder_layers",
    "num_hidden_layers",
    "num_layers",
    "n_layers",
    "n_layer",
)
_Q_HEADS = ("decoder_attention_heads", "num_attention_heads", "num_heads", "n_heads", "n_head")
_KV_HEADS = ("num_key_value_heads", "num_kv_heads", "n_kv_heads", "n_head_kv", "kv_n_heads")
_HEAD_SIZE = ("head_dim", "attention_head_dim", "kv_channels", "d_kv")
_WIDTH = ("hidden_size", "d_model", "n_embd", "n_embed", "dim")
_MAX_LEN = (
    "max_target_positions",
    "max_position_embeddings",
    "n_positions",
    "max_seq_len",
    "seq_length",
    "n_ctx",
)
_WINDOW = ("sliding_window", "sliding_window_size", "attention_window_size", "window_size")

# A nested config leaves its class's defaults out, and these are not hidden_size / heads.
_DEFAULT_HEAD_SIZES = {"gemma": 256, "gemma2": 256, "gemma3_text": 256, "qwen3": 128}
_GEMMA = {
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "query_pre_attn_scalar": 256,
    "sliding_window": 4096,
}
# More such defaults, and what a family's code does without a word in its config.
_DEFAULTS: dict[str, Config] = {
    "bloom": {"alibi": True},
    "cohere2": {"sliding_window_pattern": 4},
    "gemma2": {**_GEMMA, "sliding_window_pattern": 2, "attn_logit_softcapping": 50.0},
    "gemma3_text": {**_GEMMA, "sliding_window_pattern": 6},
    "gpt_oss": {"sliding_window_pattern": 2},
    "llama": {"num_attention_heads": 32, "hidden_size": 4096},
    "qwen2": {"use_sliding_window": False},
    "qwen3": {"use_sliding_window": False},
}
_LAYERS_WITHOUT_CACHE = ("linear_attention", "mamba", "conv", "recurrent")
_NOT_MODELLED = {
    "attn_layer_period": "only some layers attend, but all are counted: give --layers",
    "hybrid_override_pattern": "only some layers attend, but all are counted: give --layers",
    "num_kv_shared_layers": "layers that share another's cache are counted too: give --layers",
    "index_head_dim": "the sparse indexer's own cache is not counted",
    "is_encoder_decoder": "only the decoder's self-attention is counted",
}


@dataclass(frozen=True)
class Model:
    """The sizes that decide a KV cache. None is unknown."""

    layers: int | None = None
    kv_heads: int | None = None
    head_size: int | None = None
    latent_size: int | None = None  # the width of the one cached row, with latent attention (MLA)
    max_len: int | None = None
    dtype: str | None = None
    notes: tuple[str, ...] = ()

    def overridden_by(self, flags: Model) -> Model:
        """This model with all that `flags` knows. Heads given there replace a latent row."""
        known = {name: value for name, value in vars(flags).items() if value}
        if flags.kv_heads or flags.head_size:
            if flags.latent_size:
                raise UsageError("give either --latent-size, or --kv-heads and --head-size")
            known["latent_size"] = None
        return replace(self, **known)


@dataclass(frozen=True)
class Attention:
    """What a model asks of its kernels. With latent attention a head is the one cached row."""

    heads: tuple[int, int]
    head_size: int
    width: int | None  # of the residual stream
    dtype: str | None
    windows: tuple[int | None, ...]  # of its kinds of layer
    softcap: float | None
    scale: float | None  # if it is not head^-1/2
    alibi: bool
    sinks: bool
    value_size: int | None  # with latent attention

    def unused(self, op: str) -> str | None:
        """Why the model has no use for this op, if it has none."""
        if not self.value_size:
            return "the model has no latent attention" if op == "mla_attention" else None
        usable = op in ("mla_attention", "rms_norm")
        return None if usable else "the model has latent attention, which is the op mla_attention"


def read_model(path: Path) -> Model:
    """The language model of a config.json, or of a folder that holds one."""
    return _read(path, _model)


def read_attention(path: Path) -> Attention:
    """The attention of the language model of a config.json, or of a folder that holds one."""
    return _read(path, _attention)


def _read(path: Path, facts: Callable[[Config, str | None], Facts]) -> Facts:
    path = path / "config.json" if path.is_dir() else path
    outer = _read_json(path)
    config = _decoder(outer)
    dtypes = (each.get(name) for each in (config, outer) for name in ("dtype", "torch_dtype"))
    try:
        return facts(config, next((str(dtype) for dtype in dtypes if dtype), None))
    except UsageError as error:
        raise UsageError(f"{path}: {error}") from None


def _model(config: Config, dtype: str | None) -> Model:
    return Model(
        layers=_attention_layers(config),
        kv_heads=_kv_heads(config),
        head_size=_head_size(config),
        latent_size=_latent_size(config),
        max_len=_size(config, *_MAX_LEN),
        dtype=dtype,
        notes=_notes(config),
    )


def _attention(config: Config, dtype: str | None) -> Attention:
    family = _word(config.get("model_type"))
    config = {**_DEFAULTS.get(family, {}), **config}
    q_heads, latent = _size(config, *_Q_HEADS), _latent_size(config)
    kv_heads, head_size = 1 if latent else _kv_heads(config), latent or _head_size(config)
    if not q_heads or not kv_heads:
        raise UsageError("it has no num_attention_heads. Give the config.json of a transformer")
    if not head_size:
        raise UsageError("it has no head_dim, and no hidden_size that its heads divide")
    if q_heads % kv_heads:
        raise UsageError(f"{kv_heads} KV heads do not divide {q_heads} query heads")
    if q_heads > MAX_HEADS or head_size > MAX_HEAD_SIZE:
        raise UsageError(f"the limits are {MAX_HEADS} heads, of size {MAX_HEAD_SIZE}")
    dtype = dtype_name(_word(dtype or "auto"))
    divisor = _number(config, "query_pre_attn_scalar")
    scale = divisor**-0.5 if divisor else _number(config, "attention_multiplier")
    return Attention(
        heads=(q_heads, kv_heads),
        head_size=head_size,
        width=_size(config, *_WIDTH),
        dtype=None if dtype == "auto" else choose("dtype", dtype, DTYPES),
        windows=_windows(config),
        softcap=_number(config, "attn_logit_softcapping") or _number(config, "attn_logit_softcap"),
        scale=None if math.isclose(scale or 0, head_size**-0.5, rel_tol=1e-6) else scale,
        alibi=_is_on(config, "alibi") or _word(config.get("position_embedding_type")) == "alibi",
        sinks=family == "gpt_oss",
        value_size=_size(config, "kv_lora_rank"),
    )


def _windows(config: Config) -> tuple[int | None, ...]:
    """A window that no context can outgrow is none."""
    name = next((name for name in _WINDOW if _is_on(config, name)), None)
    window = _size(config, name) if name and _is_on(config, "use_sliding_window", True) else None
    if not window or window >= min(_size(config, *_MAX_LEN) or math.inf, 2**31):
        return (None,)
    if isinstance(listed := config.get("layer_types") or config.get("attention_layers"), list):
        kinds = [kind for kind in map(_word, listed) if kind not in _LAYERS_WITHOUT_CACHE]
        found = (window if "sliding" in kind or "local" in kind else None for kind in kinds)
        return tuple(dict.fromkeys(found)) or (None,)
    full = _number(config, "max_window_layers") or 0  # the first layers, which have no window
    if full >= (_size(config, *_LAYERS) or math.inf):
        return (None,)
    return (window, None) if full or _is_on(config, "sliding_window_pattern") else (window,)


def _read_json(path: Path) -> Config:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_CONFIG_BYTES + 1)
    except OSError as error:
        raise UsageError(
            f"cannot read {path}: {error.strerror}. Give a local config.json, or its folder"
        ) from None
    if len(data) > MAX_CONFIG_BYTES:
        raise UsageError(f"{path} is over 16 MiB. Give the model's config.json, not its weights")
    try:
        text = data.decode(json.detect_encoding(data), errors="replace")
        config = json.loads(text, object_pairs_hook=lambda pairs: {_word(k): v for k, v in pairs})
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{path} is not JSON ({error}). Give the model's config.json") from None
    if not isinstance(config, dict):
        raise UsageError(f"{path} must hold one JSON object, as a model's config.json does")
    return config


def _decoder(config: Config) -> Config:
    """The language model's own section of a multimodal config, with its attention settings."""
    for name in _DECODER:
        if isinstance(config.get(name), dict):
            return _decoder(config[name])
    attention = config.get("attn_config")
    return {**config, **attention} if isinstance(attention, dict) else config


def _size(config: Config, *names: str) -> int | None:
    """The first of these that is set: a positive whole number, however it was spelt."""
    name = next((name for name in names if config.get(name) is not None), None)
    if name is None:
        return None
    text = str(config[name]).strip().removesuffix(".0")
    if not (text.isdecimal() and len(text) < 19 and int(text)):
        raise UsageError(f"{name} must be a positive whole number; got {config[name]!r:.60}")
    return int(text)


def _number(config: Config, name: str) -> float | None:
    """A positive number, or None if it is absent, null or 0."""
    if not _is_on(config, name):
        return None
    with contextlib.suppress(ValueError):
        if 2.0**-100 < (number := float(str(config[name]))) < 2.0**100:
            return number
    raise UsageError(f"{name} must be a positive number; got {config[name]!r:.60}")


def _word(value: object) -> str:
    return str(value).strip().lower()


def _is_on(config: Config, name: str, default: bool = False) -> bool:
    return _word(config.get(name, default)) not in ("none", "null", "false", "0", "0.0", "")


def _attention_layers(config: Config) -> int | None:
    kinds = config.get("layer_types") or config.get("layers_block_type")
    if isinstance(kinds, list):
        return sum(_word(kind) not in _LAYERS_WITHOUT_CACHE for kind in kinds) or None
    layers = _size(config, *_LAYERS)
    return layers and layers // (_size(config, "full_attention_interval") or 1)


def _kv_heads(config: Config) -> int | None:
    if _is_on(config, "multi_query") and not _is_on(config, "new_decoder_architecture"):
        return _size(config, "n_head_kv") or 1  # Falcon 7B and StarCoder ignore num_kv_heads
    if _word(config.get("attn_type")) == "multiquery_attention":
        return 1
    if _is_on(config, "multi_query_attention"):
        return _size(config, "multi_query_group_num")
    return _size(config, *_KV_HEADS, *_Q_HEADS)


def _head_size(config: Config) -> int | None:
    if _latent_size(config):
        return None
    stated = _size(config, *_HEAD_SIZE) or _DEFAULT_HEAD_SIZES.get(_word(config.get("model_type")))
    if stated:
        return stated
    width, heads = _size(config, *_WIDTH), _size(config, *_Q_HEADS)
    return width // heads if width and heads and width % heads == 0 else None


def _latent_size(config: Config) -> int | None:
    rank = _size(config, "kv_lora_rank")
    rotary = _size(config, "qk_rope_head_dim") if _is_on(config, "qk_rope_head_dim") else None
    return rank and rank + (rotary or 0)


def _notes(config: Config) -> tuple[str, ...]:
    notes = [f"{name}: {note}" for name, note in _NOT_MODELLED.items() if _is_on(config, name)]
    if _is_on(config, "sliding_window") and _is_on(config, "use_sliding_window", default=True):
        notes.append("sliding_window: every layer is counted at full length, which is the most")
    if _head_size(config) and _size(config, "v_head_dim") not in (None, _head_size(config)):
        notes.append("v_head_dim: V is counted as wide as K")
    return tuple(notes)
