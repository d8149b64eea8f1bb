"""Calls a model's own norms, rotations and masks on values that show what they compute."""

from __future__ import annotations

import copy
import importlib
import inspect
import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from importlib.util import find_spec

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig

from oracle.models.model import Attention
from oracle.models.steps import Norm, Rope

_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": nn.functional.silu,
    "sigmoid": torch.sigmoid,
}
_AXES = (0, 1, 2)  # time, height and width


def norm(module: nn.Module, shape: torch.Size, gated: bool) -> Norm:
    """The first form of RMS norm that gives what the module gives, up to its constant weight."""
    width, generator = shape[-1], torch.Generator().manual_seed(0)
    x, gate = torch.rand(2, width, generator=generator) + 1
    x *= torch.linspace(1, 8, width)  # so that each group has a size of its own
    given = [each.expand(shape).clone() for each in (x, gate)[: 1 + gated]]
    theirs = module.forward(*given)
    groups = [size for size in range(width, 0, -1) if width % size == 0]
    gates = itertools.product(_ACTIVATIONS, (False, True)) if gated else [(None, False)]
    for (activation, first), size in itertools.product(gates, groups):
        factor = _ACTIVATIONS[activation](gate) if activation else torch.ones(width)
        grouped = (x * factor if first else x).view(-1, size)
        ours = (grouped * grouped.square().mean(1, keepdim=True).rsqrt()).flatten()
        ratios = theirs / (ours if first else ours * factor)
        if any(((ratios - weight).abs() < 1e-2).all() for weight in (1, 2)):  # 2 is 1 + weight
            return Norm(width, activation, first, size if size < width else None)
    return Norm(width, unusual="a formula of its own")


def rotation(
    rotate: Callable[..., object], x: Tensor, rest: Sequence[object], named: Mapping[str, object]
) -> Rope | None:
    """What a call of `apply_rotary_pos_emb` or its like does to each lane. None if it is unclear.

    The lanes are tried one at a time, along the batch axis. Two are a pair if they reach the same
    two lanes, which need not be their own: DeepSeek's function also puts the lanes in a new order.
    """
    lanes = x.shape[-1]
    tokens = [size if size <= 8 else 1 for size in x.shape[1:-1]]  # and one head of many
    ones = torch.eye(lanes).view(lanes, *[1] * len(tokens), lanes).repeat(1, *tokens, 1)
    try:
        turned = rotate(ones, *rest, **named)
    except (RuntimeError, IndexError):
        return None
    first = turned[0] if isinstance(turned, tuple) else turned
    if not isinstance(first, Tensor) or first.shape != ones.shape:
        return None
    reach = first.reshape(lanes, -1, lanes)[:, -1].abs() > 1e-6
    if not (turning := (reach.sum(1) == 2).nonzero().flatten().tolist()):
        return None
    return Rope(len(turning), turning[0] > 0, torch.equal(reach[turning[0]], reach[turning[1]]))


def with_axes(rope: Rope, table: nn.Module) -> Rope:
    """Which axis each pair follows. Every frequency is 1 here, so its angle is its position."""
    try:
        cos, sin = table.forward(torch.ones(1, 1, 1), torch.tensor(_AXES).view(3, 1, 1))
        lanes = torch.atan2(sin, cos).flatten().round().long().tolist()
    except (RuntimeError, IndexError, TypeError, ValueError):
        lanes = []
    half = len(lanes) // 2
    axes = lanes[:half] if lanes[:half] == lanes[half:] else lanes[::2]
    if 2 * len(axes) != rope.size or set(axes) != set(_AXES):
        return replace(rope, unusual="positions on several axes, in an order that was not read")
    sections = axes.count(0), axes.count(1), axes.count(2)
    styles = {
        "blocks": sorted(axes),
        "interleaved": [i % 3 if i < 3 * sections[i % 3] else 0 for i in range(half)],
    }
    if style := next((name for name, order in styles.items() if order == axes), None):
        return replace(rope, sections=sections, section_style=style)
    return replace(rope, axis_map=tuple(axes))


def image_masks(config: PreTrainedConfig) -> Callable[[Attention], Attention]:
    """Gives a layer the spans of tokens that see each other, from the masks of the whole model."""
    family = type(config).__module__.replace(".configuration_", ".modeling_")
    # A few configs have no classes of their own, and borrow another family's.
    classes = vars(importlib.import_module(family)).values() if find_spec(family) else ()
    own = [x for x in classes if getattr(x, "config_class", None) is type(config)]
    makers = [x.create_masks_for_generate for x in own if "create_masks_for_generate" in vars(x)]
    if not any("block_sequence_ids" in inspect.getsource(each) for each in makers):
        return lambda layer: layer
    config = copy.deepcopy(config)
    text = config.get_text_config()
    text.sliding_window, text._attn_implementation = 2, "eager"
    # Families differ on which type of token is the one that sees ahead, so both have a run of 4.
    types = torch.tensor([[0, 0, 0, 0, 1, 1, 1, 1]])
    names = dict.fromkeys(("token_type_ids", "mm_token_type_ids"), types)
    masks = makers[0](config, torch.ones(1, 8, 1), None, None, None, is_first_iteration=1, **names)

    def with_spans(layer: Attention) -> Attention:
        kind = "sliding_attention" if layer.window else "full_attention"
        sees = (masks[kind] if isinstance(masks, dict) else masks)[0, 0] == 0
        start = next((first for first in (0, 4) if sees[first, first + 3]), None)
        if start is None or not layer.causal:
            return layer
        return replace(layer, spans=True, window_cuts_spans=not sees[start + 3, start])

    return with_spans
