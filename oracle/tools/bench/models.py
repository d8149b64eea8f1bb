"""The sizes of real models' attention layers."""

from __future__ import annotations

import re
from dataclasses import dataclass

from oracle.declare import UsageError, unknown


@dataclass(frozen=True)
class Model:
    """With a `value_size` the attention is latent (MLA), and `head_size` is the cache's width.

    It is the op's default for that width: the largest power of two below it.
    """

    name: str
    heads: tuple[int, int]
    head_size: int
    hidden_size: int
    value_size: int | None = None
    window: int | None = None
    softcap: float | None = None


# A family's name stands for its first member. Gemma's are its layers without a window.
MODELS = (
    Model("llama3-8b", (32, 8), 128, 4096),
    Model("llama3-70b", (64, 8), 128, 8192),
    Model("qwen3-8b", (32, 8), 128, 4096),
    Model("qwen3-32b", (64, 8), 128, 5120),
    Model("qwen3-235b", (64, 4), 128, 4096),
    Model("gemma3-12b", (16, 8), 256, 3840),
    Model("gemma3-27b", (32, 16), 128, 5376),
    Model("gemma2-9b", (16, 8), 256, 3584, softcap=50.0),
    Model("deepseek-v3", (128, 1), 576, 7168, value_size=512),
)


def named(name: str) -> Model:
    """A model or a family, whatever the letter case and the punctuation."""
    for model in MODELS:
        family = model.name.partition("-")[0]
        if _plain(name) in map(_plain, (model.name, family, family.rstrip("0123456789"))):
            return model
    raise UsageError(unknown("model", name, [model.name for model in MODELS]))


def _plain(name: str) -> str:
    return re.sub(r"[\W_]", "", name.lower())
