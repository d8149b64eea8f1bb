"""The models that `oracle bench --model` names, one for each kind of layer."""

from __future__ import annotations

import functools
import os
from dataclasses import replace

from oracle.declare import UsageError, unknown
from oracle.models.hub import config_of
from oracle.models.model import Attention, Model
from oracle.models.needs import attention
from oracle.models.presets import MODELS, preset
from oracle.models.read import for_kernels, read_model


@functools.cache
def named(name: str) -> tuple[Model, ...]:
    """A preset, or those kinds of a config's attention that the dense ops express in full."""
    if "/" not in name and not name.lower().endswith(".json"):
        if model := preset(name):
            return (model,)
        if not os.path.lexists(name):
            raise UsageError(unknown("model", name, [model.name for model in MODELS]))
    model = for_kernels(read_model(config_of(name), name))
    kinds = dict.fromkeys(map(_as_timed, filter(_can_be_timed, model.attention)))
    if not kinds:
        layers = "; ".join(map(str, (*model.attention, *model.recurrences)))
        raise UsageError(f"no layer of {name} can be timed. It has {layers}")
    if not model.hidden_size:
        raise UsageError(f"{name} has no hidden_size")
    return tuple(replace(model, name=f"{name} ({kind})", attention=(kind,)) for kind in kinds)


def _can_be_timed(kind: Attention) -> bool:
    return kind.causal and not kind.topk and not any(each.gap for each in attention("", kind))


def _as_timed(kind: Attention) -> Attention:
    """Whose cache a layer reads, and how many such layers there are, do not change a time."""
    return replace(kind, count=1, cache="latent" if kind.cache == "latent" else "own")
