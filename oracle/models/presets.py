"""The sizes of some real models, for use without their configs."""

from __future__ import annotations

import re

from oracle.models.model import Attention, Model


def _dense(
    name: str, heads: tuple[int, int], head_size: int, width: int, softcap: float | None = None
) -> Model:
    layer = Attention(heads, head_size, head_size, softcap=softcap)
    return Model(name, (layer,), hidden_size=width, counted=False)


_LATENT = Attention((128, 1), 576, 512, cache="latent")

# A family's name stands for its first member. Gemma's are its layers without a window.
MODELS = (
    _dense("llama3-8b", (32, 8), 128, 4096),
    _dense("llama3-70b", (64, 8), 128, 8192),
    _dense("qwen3-8b", (32, 8), 128, 4096),
    _dense("qwen3-32b", (64, 8), 128, 5120),
    _dense("qwen3-235b", (64, 4), 128, 4096),
    _dense("gemma3-12b", (16, 8), 256, 3840),
    _dense("gemma3-27b", (32, 16), 128, 5376),
    _dense("gemma2-9b", (16, 8), 256, 3584, softcap=50.0),
    Model("deepseek-v3", (_LATENT,), hidden_size=7168, counted=False),
)


def preset(name: str) -> Model | None:
    """A model or a family, whatever the letter case and the punctuation."""
    for model in MODELS:
        family = model.name.partition("-")[0]
        if _plain(name) in map(_plain, (model.name, family, family.rstrip("0123456789"))):
            return model
    return None


def _plain(name: str) -> str:
    return re.sub(r"[\W_]", "", name.lower())
