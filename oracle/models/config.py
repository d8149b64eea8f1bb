"""The values of a config.json, as people type them. No torch."""

from __future__ import annotations

import re
from collections.abc import Mapping

from oracle.declare import UsageError

Config = Mapping[str, object]

MAX_LAYERS = 1024
MAX_LEN = (
    *("max_target_positions", "max_position_embeddings", "n_positions", "max_seq_len"),
    *("seq_length", "n_ctx"),
)
_SECTIONS = ("thinker_config", "text_config", "llm_config", "language_config", "decoder")
_WORDS = {"true": True, "false": False, "null": None}
_NUMBER = re.compile(r"-?\d{1,30}(\.\d+)?(e-?\d+)?")
_COUNTS = re.compile(r"(size|heads?|dim|layers?|window|embeddings|rank)$")
_CASELESS = ("model_type", "dtype", "torch_dtype", "layer_types")


def tidied(config: Config) -> dict[str, object]:
    """Keys in lower case, and numbers and switches without their quotes."""
    keys = (key.strip().lower() for key in config)
    return {key: _tidied(key, value) for key, value in zip(keys, config.values(), strict=True)}


def _tidied(key: str, value: object) -> object:
    if isinstance(value, dict):
        return value if key in ("id2label", "label2id") else tidied(value)
    if isinstance(value, list):
        return [_tidied(key, each) for each in value]
    if isinstance(value, str) and not re.search("version|name|__float__", key):
        word = value.strip().lower()
        if _NUMBER.fullmatch(word):
            value = int(word) if word.lstrip("-").isdecimal() else float(word)
        else:
            value = _WORDS.get(word, word if key in _CASELESS else value)
    whole = isinstance(value, float) and value.is_integer() and _COUNTS.search(key)
    return int(value) if whole and isinstance(value, float) else value


def language_section(config: Config) -> Config | None:
    """The part of a multimodal config that holds its language model."""
    sections = (config.get(name) for name in _SECTIONS)
    return next((each for each in sections if isinstance(each, dict)), None)


def sections(config: Config) -> list[Config]:
    """The language model's own section, and then each that lies around it."""
    inner = language_section(config)
    return [config] if inner is None else [*sections(inner), config]


def size(config: Config, *names: str) -> int | None:
    """The first of these that is set, which must be a positive whole number."""
    name = next((name for name in names if config.get(name) is not None), None)
    if name is None:
        return None
    value = config[name]
    if isinstance(value, bool) or not isinstance(value, int) or not 0 < value < 2**62:
        raise UsageError(f"{name} must be a positive whole number; got {value!r:.60}")
    return value


def number(config: Config, name: str) -> float | None:
    """A positive number, or None if it is absent, null or 0."""
    if not (value := config.get(name)):
        return None
    if isinstance(value, bool) or not isinstance(value, int | float) or not 1e-30 < value < 1e30:
        raise UsageError(f"{name} must be a positive number; got {value!r:.60}")
    return float(value)
