"""The models that `oracle bench --model` names, one for each kind of layer."""

from __future__ import annotations

import functools
import os
from dataclasses import replace

from oracle.declare import UsageError, unknown
from oracle.models.hub import config_of
from oracle.models.model import Attention, Model, Recurrence
from oracle.models.needs import attention
from oracle.models.presets import MODELS, preset
from oracle.models.read import for_kernels, read_model


@functools.cache
def named(name: str) -> tuple[Model, ...]:
    """A preset, or a config's recurrent steps and its kinds of plain, causal attention."""
    if "/" not in name and not name.lower().endswith(".json"):
        if model := preset(name):
            return (model,)
        if not os.path.lexists(name):
            raise UsageError(unknown("model", name, [model.name for model in MODELS]))
    model = for_kernels(read_model(config_of(name), name))
    kinds = dict.fromkeys(map(_as_timed, filter(_can_be_timed, model.attention)))
    steps = (step for each in model.recurrences for step in each.steps if not step.unusual)
    recurring = [
        replace(
            model, name=f"{name} ({step})", attention=(), recurrences=(Recurrence("", 1, (step,)),)
        )
        for step in dict.fromkeys(steps)
    ]
    if not kinds and not recurring:
        layers = "; ".join(map(str, (*model.attention, *model.recurrences)))
        raise UsageError(f"no layer of {name} can be timed. It has {layers}")
    if not model.hidden_size:
        raise UsageError(f"{name} has no hidden_size")
    attending = (
        replace(model, name=f"{name} ({x})", attention=(x,), recurrences=()) for x in kinds
    )
    return (*attending, *recurring)


def _can_be_timed(kind: Attention) -> bool:
    plain = kind.causal and not kind.topk and not kind.chunk
    return plain and not any(each.gap for each in attention("", kind))


def _as_timed(kind: Attention) -> Attention:
    """Whose cache a layer reads, and how many such layers there are, do not change a time."""
    return replace(kind, count=1, cache="latent" if kind.cache == "latent" else "own")
