"""The sizes of some real models, for use without their configs."""

from __future__ import annotations

import re
from dataclasses import replace

from oracle.models.model import Attention, Model


def _model(name: str, layer: Attention, hidden: int, intermediate: int, vocab: int) -> Model:
    model = Model(name, (layer,), hidden_size=hidden, counted=False)
    return replace(model, intermediate_size=intermediate, vocab_size=vocab)


# A family's name stands for its first member. Gemma's are its layers without a window.
MODELS = (
    _model("llama3-8b", Attention((32, 8), 128, 128), 4096, 14336, 128256),
    _model("llama3-70b", Attention((64, 8), 128, 128), 8192, 28672, 128256),
    _model("qwen3-8b", Attention((32, 8), 128, 128), 4096, 12288, 151936),
    _model("qwen3-32b", Attention((64, 8), 128, 128), 5120, 25600, 151936),
    _model("qwen3-235b", Attention((64, 4), 128, 128), 4096, 12288, 151936),
    _model("gemma3-12b", Attention((16, 8), 256, 256), 3840, 15360, 262208),
    _model("gemma3-27b", Attention((32, 16), 128, 128), 5376, 21504, 262208),
    _model("gemma2-9b", Attention((16, 8), 256, 256, softcap=50.0), 3584, 14336, 256000),
    _model("deepseek-v3", Attention((128, 1), 576, 512, cache="latent"), 7168, 18432, 129280),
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
