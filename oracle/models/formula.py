"""What one call of attention computes: its sizes, scale, mask, cap and sinks."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from oracle.declare import UsageError
from oracle.models.block import is_an_indexer
from oracle.models.model import Attention

Eager = Callable[..., tuple[Tensor, Tensor | None]]
_MASKED = -1e3  # a logit below this has been masked out
_INDICES = ("indices", "block_indices")


def handed(
    module: nn.Module,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    arguments: Mapping[str, Any],
) -> Attention:
    """A call of transformers' attention interface."""
    indexed = any(map(is_an_indexer, module.modules()))
    sparse = indexed or any(arguments.get(name) is not None for name in _INDICES)
    compressor = getattr(module, "compressor", None)
    layer = Attention(
        heads=(q.shape[1], k.shape[1]),
        head_size=k.shape[3],
        value_size=v.shape[3],
        scale=arguments.get("scaling") or q.shape[3] ** -0.5,
        causal=mask is not None and bool((mask[..., 0, 1 : q.shape[2]] < _MASKED).all()),
        window=arguments.get("sliding_window"),
        topk=getattr(module.config, "index_topk", None) if sparse else None,
        compression=compressor and compressor.compress_rate,
        softcap=arguments.get("softcap"),
        sinks=arguments.get("s_aux") is not None,
    )
    if not layer.sinks and any("sink" in name for name, _ in module.named_parameters()):
        return replace(layer, sinks=True, unusual="sinks of its own making")
    if sparse and not layer.topk:
        return replace(layer, unusual="keys that an indexer picks")
    if mask is not None and mask[mask > _MASKED].any():
        steps = mask[0, :, -1].diff()  # ALiBi rises evenly from key to key
        if steps.min() > 0 and torch.allclose(steps, steps[:, :1], rtol=0.05):
            return replace(layer, alibi=True)
        return replace(layer, unusual="a bias on its logits")
    return layer


def confirmed(
    layer: Attention,
    eager: Eager,
    module: nn.Module,
    qkv: Sequence[Tensor],
    mask: Tensor | None,
    arguments: Mapping[str, Any],
) -> Attention:
    """The layer, marked as unusual unless the model's own `eager` agrees on random values."""
    assert layer.scale
    generator = torch.Generator().manual_seed(0)
    q, k, v = (torch.randn(each.shape, generator=generator) for each in qkv)
    q *= 3 / layer.scale / math.sqrt(layer.head_size)
    arguments = {  # a bias that comes from the weights is all ones, which would not show
        name: torch.randn(each.shape, generator=generator) if _is_float(each) else each
        for name, each in arguments.items()
    }
    theirs, _ = eager(module, q, k, v, mask, **arguments)
    k, v = (each.repeat_interleave(layer.heads[0] // layer.heads[1], 1) for each in (k, v))
    logits = q @ k.mT * layer.scale
    if layer.softcap:
        logits = layer.softcap * torch.tanh(logits / layer.softcap)
    if mask is not None:
        logits = logits + mask
    total = logits.logsumexp(3, keepdim=True)
    if arguments.get("s_aux") is not None:
        total = total.logaddexp(arguments["s_aux"].view(-1, 1, 1))
    if not torch.allclose(theirs.transpose(1, 2), (logits - total).exp() @ v, atol=1e-3):
        layer = replace(layer, unusual=layer.unusual or "a formula of its own")
    # OPT and Whisper scale q beforehand, and engines leave that to the kernel.
    early = getattr(module, "scaling", None) if layer.scale == 1 else None
    return _with_scale(layer, early or layer.scale or 1)


def _is_float(value: object) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point() and value.dim() > 1


def of_logits(module: Any, logits: Tensor, kv_heads: int | None, size: int) -> Attention:
    """Attention that is written out in the model, from what it passes to softmax.

    q and K are all ones, so a query's logit for its own key is the scale times the head size, plus
    any bias. RoPE does not change that.
    """
    logits = logits.reshape(-1, *logits.shape[-2:]).double()
    own = logits.diagonal(dim1=1, dim2=2)
    steps = own.diff(dim=1)
    alibi = bool(steps.abs().max() > 1e-3)
    level = (own - own[0]).abs().amax(0) < 1e-3  # where ALiBi adds nothing
    linear = torch.allclose(steps, steps[:, :1], atol=0.02)
    others = [name for name, each in module.named_children() if isinstance(each, nn.Embedding)]
    scale = float(own[0][level][0]) / size if size and level.any() else 0
    known = any(math.isclose(scale, each, rel_tol=1e-5) for each in (1, (size or 1) ** -0.5))
    if not known or not linear or others:
        raise UsageError(f"it is not clear what its {type(module).__name__} computes")
    local = getattr(module, "attention_type", None) == "local"  # GPT-Neo's mask is a buffer
    layer = Attention(
        heads=(len(logits), kv_heads or len(logits)),
        head_size=size,
        value_size=size,
        causal=bool((logits[:, 0, 1:] < _MASKED).all()),
        window=module.config.window_size if local else None,
        alibi=alibi,
    )
    return _with_scale(layer, scale)


def _with_scale(layer: Attention, scale: float) -> Attention:
    usual = math.isclose(scale, layer.head_size**-0.5, rel_tol=1e-5)
    return replace(layer, scale=None if usual else float(scale))
