"""Checks of arguments. Each refusal is a ValueError that begins with the argument's name."""

from __future__ import annotations

import torch
from torch import Tensor


def at_least(least: float, **arguments: float) -> None:
    for name, value in arguments.items():
        if not value >= least:
            raise ValueError(f"{name} must be at least {least}; got {value}")


def between(least: int, most: int, **arguments: int) -> None:
    for name, value in arguments.items():
        if not least <= value <= most:
            raise ValueError(f"{name} must lie between {least} and {most}; got {value}")


def has_shape(shape: tuple[int | None, ...], **arguments: Tensor | None) -> None:
    """None in `shape` matches any size. An argument that is None passes."""
    for name, tensor in arguments.items():
        if tensor is None:
            continue
        sizes = zip(shape, tensor.shape, strict=False)
        if tensor.ndim != len(shape) or any(want not in (None, got) for want, got in sizes):
            wanted = ", ".join("any" if size is None else str(size) for size in shape)
            raise ValueError(f"{name} must have the shape [{wanted}]; got {list(tensor.shape)}")


def below(limit: int, **arguments: Tensor) -> None:
    """Every element lies in [0, limit). Indexing would wrap a negative one around."""
    for name, indices in arguments.items():
        outside = indices[(indices < 0) | (indices.long() >= limit)]
        if len(outside):
            raise ValueError(f"{name} must lie in [0, {limit}); got {outside[0].item()}")


def distinct(**arguments: Tensor) -> None:
    for name, indices in arguments.items():
        values, counts = indices.unique(return_counts=True)
        if len(repeated := values[counts > 1]):
            raise ValueError(f"{name} must be distinct; got {repeated[0].item()} more than once")


def not_negative(**arguments: Tensor) -> None:
    for name, values in arguments.items():
        if len(negative := values[values < 0]):
            raise ValueError(f"{name} must not be negative; got {negative[0].item()}")


def divisors(**arguments: float | Tensor) -> None:
    for name, value in arguments.items():
        rounded = torch.as_tensor(value, dtype=torch.float32, device="cpu")
        if not (rounded.isfinite().all() and rounded.all()):
            raise ValueError(f"{name} must be finite and not 0 in float32; got {value}")


def split_heads(head_size: int, **arguments: Tensor) -> list[Tensor]:
    """Each with its last axis cut into heads. No head may straddle two tokens."""
    at_least(1, head_size=head_size)
    for name, x in arguments.items():
        if x.shape[-1] % head_size:
            raise ValueError(
                f"{name} must hold whole heads of {head_size} lanes; got {x.shape[-1]}"
            )
    return [x.unflatten(-1, (-1, head_size)) for x in arguments.values()]
