"""Positions on three axes, and the sections that deal the pairs out to them."""

from __future__ import annotations

from collections.abc import Sequence
from random import Random

import torch
from torch import Tensor

from oracle.core.sizes import chance
from oracle.core.stream import Stream

_OF_MODELS = ((16, 24, 24), (24, 20, 20), (22, 22, 20), (11, 11, 10), (8, 12, 12))


def among_images(stream: Stream, text: Tensor, stop: int) -> Tensor:
    """[3, tokens]: the positions of text, with runs of its tokens made patches of a grid.

    A batch may begin in the middle of an image, so each run starts anywhere in its grid.
    """
    tokens = len(text)
    run = (stream.integers(4 << int(stream.integers(4, 1)), tokens) == 0).cumsum(0)
    first = torch.searchsorted(run, run)
    patch = torch.arange(tokens) - first + stream.integers(256, tokens + 1)[run]
    height, width = 1 + stream.integers(12, 2, tokens + 1)[:, run]
    grid = torch.stack([patch // (height * width), patch // width % height, patch % width])
    is_image = stream.integers(2, tokens + 1) > 0
    is_image[run[tokens // 2 :][:1]] = True
    positions = torch.where(is_image[run], (text[first] + grid) % stop, text)
    if tokens:  # the furthest position stays, on one axis
        positions[int(stream.integers(3, 1)), text.argmax()] = text.max()
    return positions


def in_proportion(sections: Sequence[int], pairs: int) -> tuple[int, ...]:
    """Sections like these that sum to `pairs`. Each has a pair, as far as there are enough."""
    least = int(pairs >= 3)
    height, width = (least + n * (pairs - 3 * least) // sum(sections) for n in sections[1:])
    return pairs - height - width, height, width


def draw_sections(rng: Random, pairs: int) -> tuple[int, ...]:
    """A model's, thirds, or any three counts."""
    if (known := [each for each in _OF_MODELS if sum(each) == pairs]) and chance(rng, 0.5):
        return rng.choice(known)
    if pairs < 4 or chance(rng, 0.15):
        return in_proportion((1, 1, 1), pairs)
    first, second = sorted(rng.sample(range(1, pairs), 2))
    return first, second - first, pairs - second
