"""Runs a model of any size on a few tokens, in little memory, by leaving out its weights.

Matrices stay on the meta device, and whatever is computed from one is all ones. Everything else is
real, so masks, positions and routing behave as they do in the model.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

_LARGEST_REAL = 2**22  # elements. Anything larger is taken for a weight
_MIXTURES = ("MoE", "Moe", "MoeBlock", "MoEBlock")


def fill(model: nn.Module, initialise: Callable[[nn.Module], object]) -> None:
    """Give a model on the meta device its buffers, zeros for biases and ones for other vectors."""
    outputs: dict[type, object] = {}
    for module in model.modules():
        buffers = [
            name
            for name, each in module.named_buffers(recurse=False)
            if each.numel() <= _LARGEST_REAL
        ]
        for name in buffers:
            setattr(module, name, torch.zeros_like(getattr(module, name), device="cpu"))
        if buffers:
            initialise(module)
        for name in buffers:
            if name.endswith("inv_freq"):  # lanes that turn slowly, or by 0, are rotary lanes too
                getattr(module, name).fill_(1)
        for name, vector in list(module.named_parameters(recurse=False)):
            if vector.dim() < 2:
                value = name != "bias" or isinstance(module, nn.LayerNorm)  # which makes ones 0
                values = torch.full(vector.shape, value, dtype=vector.dtype)
                setattr(module, name, nn.Parameter(values, requires_grad=False))
        if type(module).__name__.endswith(_MIXTURES):
            module.forward = functools.partial(_once, outputs, module)


def _once(
    outputs: dict[type, object], module: nn.Module, *args: object, **kwargs: object
) -> object:
    """Experts take most of the time, and give the same in every layer."""
    if type(module) not in outputs:
        outputs[type(module)] = type(module).forward(module, *args, **kwargs)
    return outputs[type(module)]


class Weightless(TorchFunctionMode):
    """A function that mixes real tensors with weights gives ones of the right shape."""

    def __torch_function__(
        self,
        func: Callable[..., object],
        types: object,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> object:
        kwargs = kwargs or {}
        if func is nn.functional.linear and not args[0].is_meta:  # the meta kernel is far slower
            return torch.ones(*args[0].shape[:-1], len(args[1]), dtype=args[0].dtype)
        if func is Tensor.to:  # nothing changes its device
            return args[0].to(func(torch.empty(0, dtype=args[0].dtype), *args[1:], **kwargs).dtype)
        if len(_devices([*args, *kwargs.values()])) < 2:
            return func(*args, **kwargs)
        if func is Tensor.__getitem__ and isinstance(args[1], Tensor) and not args[1].dim():
            return args[0][int(args[1])]  # one expert's weights
        args, kwargs = tree_map_only(Tensor, lambda x: x.to("meta"), (args, kwargs))
        return tree_map_only(Tensor, _ones, func(*args, **kwargs or {}))


def _devices(values: Sequence[object]) -> set[bool]:
    found = {each.is_meta for each in values if isinstance(each, Tensor)}
    return found.union(*(_devices(each) for each in values if isinstance(each, list | tuple)))


def _ones(x: Tensor) -> Tensor:
    return torch.ones(x.shape, dtype=x.dtype) if x.numel() <= _LARGEST_REAL else x
