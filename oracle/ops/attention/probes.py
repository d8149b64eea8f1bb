"""Values for q, K and V that make a fault show instead of averaging it away.

A probe is three patterns of about unit size, built so that q.k is about 1 where it matters; the
case's `peak` and gains scale them. Saved cases depend on these bits: give a changed probe a new
name.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from oracle.core.stream import Stream
from oracle.ops.attention.case import AttentionCase
from oracle.ops.attention.masks.mask import visible
from oracle.ops.attention.masks.spans import Row

CENSUS_DEPTH = 32  # tokens to a column: one more or less must exceed the bound in bfloat16
_EDGE_ROWS = 128  # queries whose edges are found at once


class Canvas(NamedTuple):
    """One sequence to be painted."""

    case: AttentionCase
    stream: Stream
    queries: int
    keys: int
    spans: Row = ()
    table: Tensor | None = None

    @property
    def q_shape(self) -> tuple[int, int, int]:
        return self.queries, self.case.q_heads, self.case.head_size

    @property
    def k_shape(self) -> tuple[int, int, int]:
        return self.keys, self.case.kv_heads, self.case.head_size

    @property
    def v_shape(self) -> tuple[int, int, int]:
        return self.keys, self.case.kv_heads, self.case.v_lanes


class Probe(NamedTuple):
    keys: Callable[[Canvas], Tensor]
    queries: Callable[[Canvas, Tensor], Tensor]  # given the keys
    values: Callable[[Canvas], Tensor]


def normal_keys(canvas: Canvas) -> Tensor:
    return canvas.stream.normal(*canvas.k_shape)


def sign_keys(canvas: Canvas) -> Tensor:
    return canvas.stream.signs(*canvas.k_shape)


def outlier_keys(canvas: Canvas) -> Tensor:
    """A few lanes that dwarf the rest and lean one way, as in trained models."""
    stream, (_, heads, lanes) = canvas.stream, canvas.k_shape
    loud = stream.integers(16, heads, lanes) == 0
    noise = stream.normal(*canvas.k_shape)
    return torch.where(loud, noise / 4 + 3 * stream.signs(heads, lanes), noise / 8)


def ladder_keys(canvas: Canvas) -> Tensor:
    """Each lane is one course of logits: random, rising, falling, stepped, all high or all low."""
    stream, (keys, heads, lanes) = canvas.stream, canvas.k_shape
    position = torch.arange(keys, dtype=torch.float32)
    rise, steps = position / max(keys - 1, 1), position // 16 / max((keys - 1) // 16, 1)
    random = stream.uniform(keys)
    ripple = random * min(1, 4 / max(canvas.case.peak, 1))
    late = (position >= int(stream.integers(keys + 1, 1))).float()
    courses = [2 * random - 1, 2 * random - 1, rise, -rise, steps, -steps, 1 - ripple, ripple - 1]
    courses += [late - ripple / 2, -late + ripple / 2]
    chosen = stream.integers(len(courses), heads * lanes)
    return torch.stack(courses, 1).index_select(1, chosen).view(keys, heads, lanes)


def leading_keys(canvas: Canvas) -> Tensor:
    """The leaders score 1 in every lane, and the rest nearly 0."""
    keys = canvas.stream.normal(*canvas.k_shape) / 32
    keys[_leaders(canvas)] = 1
    return keys


def _leaders(canvas: Canvas) -> slice:
    return slice(0, 1 + canvas.keys // 64 % 4) if canvas.case.seed % 4 else slice(-1, None)


def zero_queries(canvas: Canvas, keys: Tensor) -> Tensor:
    return torch.zeros(canvas.q_shape)


def normal_queries(canvas: Canvas, keys: Tensor) -> Tensor:
    return canvas.stream.normal(*canvas.q_shape) / math.sqrt(canvas.case.head_size)


def one_hot_queries(canvas: Canvas, keys: Tensor) -> Tensor:
    """Each query reads one lane of K, often the last."""
    queries, heads, lanes = canvas.q_shape
    lane = canvas.stream.integers(lanes + lanes // 8, queries, heads, 1).clamp(max=lanes - 1)
    return torch.zeros(canvas.q_shape).scatter_(2, lane, 1.0)


def needle_queries(canvas: Canvas, keys: Tensor) -> Tensor:
    """Each query points at one key: at an edge of what it sees, of a page, a tile or a split."""
    case, stream, (queries, heads, lanes) = canvas.case, canvas.stream, canvas.q_shape
    own = torch.arange(canvas.keys - queries, canvas.keys)[:, None].expand(queries, heads)
    first = torch.stack([mask.oldest(own) for mask in case.masks]).amax(0).clamp(min=0)
    anywhere = first + stream.integers(2**31, queries, heads) % (own + 1 - first).clamp(min=1)
    steps = torch.tensor([case.page_size, case.page_size, 16, 32, 64, 128, 256, 512, 1024, 4096])
    step = steps[stream.integers(len(steps), queries, heads)]
    edge, last_edge = anywhere // step * step, own // step * step
    places = [*(key for mask in case.masks for key in mask.edges(own)), anywhere, anywhere]
    places += [edge, edge - 1, last_edge, last_edge - 1, torch.full_like(own, canvas.keys - 1)]
    target = torch.stack(places, 2).gather(2, stream.integers(len(places), queries, heads, 1))
    kv_head = torch.arange(heads) // (heads // case.kv_heads)
    return keys[target[..., 0].clamp(0, canvas.keys - 1), kv_head] / lanes


def edge_queries(canvas: Canvas, keys: Tensor) -> Tensor:
    """Each query points at a key on either side of a place where its mask turns on or off."""
    (queries, heads, lanes), masks = canvas.q_shape, canvas.case.masks_with(canvas.spans)
    targets = [torch.zeros(0, heads, dtype=torch.int64)]
    for rows in torch.arange(queries).split(_EDGE_ROWS) if queries else ():
        own, table = rows[:, None] + canvas.keys - queries, canvas.table
        seen = visible(
            masks, own, torch.arange(canvas.keys), None if table is None else table[rows]
        )
        ends = seen.new_zeros(len(rows), 1)
        edges = seen.diff(prepend=ends, append=ends).cumsum(1)  # so far, up to before each key
        which = canvas.stream.integers(2**31, len(rows), heads) % edges[:, -1:].clamp(min=1)
        side = canvas.stream.integers(2, len(rows), heads)
        targets.append(torch.searchsorted(edges, which + 1) - side)
    kv_head = torch.arange(heads) // (heads // canvas.case.kv_heads)
    return keys[torch.cat(targets).clamp(0, canvas.keys - 1), kv_head] / lanes


def normal_values(canvas: Canvas) -> Tensor:
    return canvas.stream.normal(*canvas.v_shape)


def census_values(canvas: Canvas) -> Tensor:
    """Each token votes in one lane, so the output shows the weights.

    Where there are too many to count, a sample votes, with the tokens at the likeliest edges.
    """
    stream, (keys, heads, lanes) = canvas.stream, canvas.v_shape
    position = torch.arange(keys)[:, None]
    lane = (position + position // lanes * 3 + stream.integers(lanes, heads)) % lanes
    votes = torch.ones(keys, heads)
    if keys > CENSUS_DEPTH * lanes:
        edges = ((position + 1) % 512 < 2) | (position < 4) | (position >= keys - 20)
        votes = (edges | (stream.integers(keys, keys, heads) < CENSUS_DEPTH // 2 * lanes)).float()
    return torch.zeros(canvas.v_shape).scatter_(2, lane[..., None], votes[..., None])


def constant_values(canvas: Canvas) -> Tensor:
    """The same V in every key: whatever the weights are, the output is that V."""
    stream, (_, heads, lanes) = canvas.stream, canvas.v_shape
    return ((1 + 3 * stream.uniform(heads, lanes)) * stream.signs(heads, lanes)).expand(
        canvas.v_shape
    )


def cancelling_values(canvas: Canvas) -> Tensor:
    """The second half undoes the first, so partial sums are large and the total is not."""
    half = (torch.arange(canvas.keys) < canvas.keys // 2).float()[:, None, None]
    return constant_values(canvas) * (2 * half - 1) + normal_values(canvas) / 16


def hollow_values(canvas: Canvas) -> Tensor:
    """The leaders carry nothing: the output is made of the smallest weights alone."""
    values = normal_values(canvas).abs()
    values[_leaders(canvas)] = 0
    return values


PROBES = {
    "census": Probe(normal_keys, zero_queries, census_values),
    "constant": Probe(normal_keys, zero_queries, constant_values),
    "cancel": Probe(normal_keys, zero_queries, cancelling_values),
    "needle": Probe(sign_keys, needle_queries, normal_values),
    "edge": Probe(sign_keys, edge_queries, normal_values),
    "ladder": Probe(ladder_keys, one_hot_queries, census_values),
    "plateau": Probe(ladder_keys, one_hot_queries, constant_values),
    "sink": Probe(leading_keys, one_hot_queries, hollow_values),
    "weights": Probe(normal_keys, normal_queries, census_values),
    "normal": Probe(normal_keys, normal_queries, normal_values),
    "level": Probe(normal_keys, normal_queries, constant_values),
    "outliers": Probe(outlier_keys, normal_queries, normal_values),
}
