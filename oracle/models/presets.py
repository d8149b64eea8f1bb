"""The sizes of some real models, for use without their configs."""

from __future__ import annotations

import re
from dataclasses import replace

from oracle.models.model import Attention, Model, Recurrence
from oracle.models.steps import Conv, DeltaRule, Recurrent, Scan


def _model(
    name: str, layer: Attention, hidden: int, intermediate: int, vocab: int, *steps: Recurrent
) -> Model:
    recurrences = (Recurrence(name, steps=steps, whole=True),) if steps else ()
    model = Model(name, (layer,), recurrences, hidden_size=hidden, counted=False)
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
    _model(
        *("qwen3.5-9b", Attention((16, 4), 256, 256), 4096, 12288, 248320),
        Conv(8192, 4, bias=False, silu=True),
        DeltaRule(16, 32, 128, 128, l2norm=True, by_channel=False),
    ),
    _model(
        *("nemotron-h-8b", Attention((32, 8), 128, 128), 4096, 21504, 131072),
        Conv(10240, 4, bias=True, silu=True),
        Scan(128, 64, 8, 128, dt_bias=True, skip=True, gate=False),
    ),
)


def preset(name: str) -> Model | None:
    """A model or a family, whatever the letter case and the punctuation."""
    for model in MODELS:
        family = model.name.rpartition("-")[0]
        if _plain(name) in map(_plain, (model.name, family, family.rstrip("0123456789"))):
            return model
    return None


def _plain(name: str) -> str:
    return re.sub(r"[\W_]", "", name.lower())
