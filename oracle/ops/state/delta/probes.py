"""The values of `delta_rule`'s cases. Saved cases depend on these bits: rename a changed probe.

The running bound is as wide as all that the state holds. So a query resembles recent keys, and
the longer a sequence, the more of its heads forget quickly.
"""

from __future__ import annotations

from typing import TypeVar, cast

import torch
from torch import Tensor

from oracle.core.stream import Stream
from oracle.ops.state.delta.case import DeltaCase
from oracle.ops.state.running import LONGEST_CHUNK

Values = dict[str, Tensor]
T = TypeVar("T")

MOST_UNITS = 64  # of a value in the dictionary
ERASE, RAW_ERASE = -256, -32  # log decays whose small multiples float32 holds in any base
_SLOW = (0, 0, 0.001, 0.02, 0.1, 0.3)  # the mean -log_decay of a head
_FAST = (0.5, 0.7, 0.7, 1, 1, 1.5, 1.5, 2, 3, 8, 40, 200)


def ordinary(case: DeltaCase, tokens: int, k_heads: int, head_size: int, random: Stream) -> Values:
    keys = case.but(exponents=(0, 0)).rows_of("k", tokens, k_heads, head_size, dtype=torch.float32)
    return _around(case, keys, random)


def alike_keys(
    case: DeltaCase, tokens: int, k_heads: int, head_size: int, random: Stream
) -> Values:
    """A few directions, equal or blurred: each token corrects much of what the last ones stored."""
    few = random.normal(_pick(random, 1, 1, 2, 3), k_heads, head_size)
    blur = _pick(random, 0, 0, 0.125, 0.5) * random.normal(tokens, k_heads, head_size)
    return _around(case, few[random.integers(len(few), tokens)] + blur, random)


def sparse_keys(
    case: DeltaCase, tokens: int, k_heads: int, head_size: int, random: Stream
) -> Values:
    """Keys on three lanes, so that single elements of the state stand above the bound of a row."""
    lanes = random.integers(head_size, 1, k_heads, 3).expand(tokens, -1, -1)
    keys = torch.zeros(tokens, k_heads, head_size)
    for lane in lanes.split(1, -1):
        keys.scatter_(-1, lane, random.normal(tokens, k_heads, 1))
    return _around(case, keys, random)


def dictionary(
    case: DeltaCase,
    tokens: int,
    seqs: int,
    v_heads: int,
    k_heads: int,
    l2norm: bool,
    random: Stream,
) -> Values:
    """One-hot keys and queries: a query returns the last value that was stored under its key."""
    _, V, K = case.state_shape
    ranks = random.integers(_pick(random, 1, 2, 4, 16, K, K, K), 2, tokens, k_heads)
    keys = random.permutation(K)[ranks.amin(0) % K]  # some are rare, and so are kept for long
    rows, kind = torch.arange(tokens)[:, None], random.integers(4, tokens, k_heads)
    back = random.integers(2**30, tokens, k_heads) % torch.where(kind < 2, 3, rows + 1)
    queries = keys.gather(0, (rows - back).clamp(min=0))
    queries = torch.where(kind == 3, random.integers(K, tokens, k_heads), queries)
    q, k = (torch.eye(K)[lanes] * (16 if l2norm else 1) for lanes in (queries, keys))
    written = random.uniform(tokens, v_heads) < _pick(random, 1, 0.9, 0.9, 0.5, 0.5, 0.1)
    whole = {"v": (tokens, v_heads, V), "state": (seqs, v_heads, V, K)}
    found = {name: (random.uniform(*x) * 129).floor() - MOST_UNITS for name, x in whole.items()}
    return {"q": q, "k": k, **found, **_exact_gates(case, written, _erasures(case, random))}


def _erasures(case: DeltaCase, random: Stream) -> Tensor:
    """bool [tokens, v_heads, lanes]. A lane has one at most in each block of 256 rows."""
    tokens, (heads, _, K) = case.sizes["tokens"], case.state_shape
    shape = -(-tokens // LONGEST_CHUNK), 1, heads, K if case.by_channel else 1
    rows = random.integers(min(tokens, LONGEST_CHUNK), *shape)
    share = _pick(random, 0, 0.1, 0.5, 0.5) if case.scalars["min_log_decay"] is None else 0
    chosen = torch.arange(min(tokens, LONGEST_CHUNK))[:, None, None] == rows
    return (chosen & (random.uniform(*shape) < share)).flatten(0, 1)[:tokens]


def _exact_gates(case: DeltaCase, written: Tensor, erased: Tensor) -> Values:
    if not case.raw:
        decays = erased.float() * ERASE
        return {"beta": written.float(), "log_decay": decays[..., 0], "channel_log_decay": decays}
    _, heads, lanes = erased.shape
    bias = (torch.arange(heads)[:, None] + torch.arange(lanes)) % 7 - 3.0
    decays = torch.where(erased, -RAW_ERASE, RAW_ERASE) - bias
    return {
        "a_log": torch.zeros(heads),
        "dt_bias": bias[:, 0],
        "raw_decay": decays[..., 0],
        "channel_dt_bias": bias,
        "channel_raw_decay": decays,
        "raw_beta": torch.where(written, 32.0 if case.scalars["max_beta"] == 1 else 0.0, -32.0),
    }


def _around(case: DeltaCase, keys: Tensor, random: Stream) -> Values:
    """All else for keys in these directions. A state holds something under its first key."""
    (tokens, k_heads, K), (v_heads, V, _) = keys.shape, case.state_shape
    keys, size = _unit(keys), _pick(random, 1, 1, 1, 1 / 32, 8)
    earlier = keys[(torch.arange(tokens) - 1 - random.integers(3, tokens)).clamp(min=0)]
    queries = _unit(keys + earlier * 0.75 + _unit(random.normal(tokens, k_heads, K)) * 0.75)
    first = keys[torch.tensor(case.query_start[:-1]).clamp(max=tokens - 1)].float()
    first = first.repeat_interleave(v_heads // k_heads, 1)[:, :, None]
    state = random.normal(case.num_seqs, v_heads, V, K).mul_(size * _pick(random, 1, 1, 4) / K**0.5)
    state += random.normal(case.num_seqs, v_heads, V, 1) * size * first
    values = case.but(exponents=(0, 0)).rows_of("v", tokens, v_heads, V, dtype=torch.float32)
    gates = _raw_gates(case, random) if case.raw else _gates(case, random)
    q, k = queries * _lengths(case, random, 4), keys * _lengths(case, random, 1)
    return {"q": q, "k": k, "v": values * size, "state": state, **gates}


def _unit(x: Tensor) -> Tensor:
    return x / x.double().square().sum(-1, keepdim=True).sqrt().clamp(min=2**-100)


def _lengths(case: DeltaCase, random: Stream, most: float) -> Tensor:
    """Any under `l2norm`. Otherwise they stay below `most`, even when their lanes are rounded."""
    shape = case.sizes["tokens"], case.sizes["k_heads"], 1
    if not case.scalars["l2norm"]:
        return (random.uniform(*shape) * 2 + 0.25).clamp(max=1 - 2**-7) * _pick(random, 1, most)
    low, high = case.exponents
    powers = torch.tensor([2.0**n for n in range(low, high + 1)], dtype=torch.float64)
    return powers[random.integers(len(powers), *shape)] * (0.5 + 4 * random.uniform(*shape))


def _gates(case: DeltaCase, random: Stream) -> Values:
    tokens, (heads, _, K) = case.sizes["tokens"], case.state_shape
    beta = (random.uniform(tokens, heads) * 1.25 - 0.0625).clamp(0, 1)
    decays = -_rates(case, random) * (random.uniform(tokens, heads) * 2.125 - 0.125).clamp(min=0)
    sudden = random.uniform(tokens, heads) < _pick(random, 0, 0, 0.05)
    decays = torch.where(sudden, -300 * random.uniform(tokens, heads), decays)
    if case.by_channel:  # some lanes forget much sooner than the slowest
        lanes = 1 + random.uniform(heads, K).square() * 4
        decays = (decays[..., None] - 0.0625) * lanes * (0.5 + random.uniform(tokens, heads, K))
    least = cast(float | None, case.scalars["min_log_decay"]) or -400
    most = cast(float, case.scalars["max_beta"])
    return {"beta": beta * most, case.given[1]: decays.clamp(min=least)}


def _raw_gates(case: DeltaCase, random: Stream) -> Values:
    """raw_decay + dt_bias runs from -40 to 40, and exp(a_log) from 0.05 to 16."""
    tokens, (heads, _, K) = case.sizes["tokens"], case.state_shape
    slow = _rates(case, random) < _FAST[0]
    a_log = torch.where(slow, -3.0, -0.5) + random.uniform(heads).square() * 3.25
    dt_bias = random.normal(heads) - torch.where(slow, 3.0, -0.5)
    spreads = torch.tensor([1, 1, 1, 2, 4, 16])[random.integers(6, 2, 1, heads)]
    raw_decay, raw_beta = (random.normal(2, tokens, heads) * spreads).clamp(-32, 32)
    if case.by_channel:  # a head's slowest lane is still about as quick as the head
        dt_bias = dt_bias[:, None] + 2 * random.uniform(heads, K)
        raw_decay = (raw_decay[..., None] + 2 * random.uniform(tokens, heads, K)).clamp(max=32)
    prefix = "channel_" * case.by_channel
    by_form = {f"{prefix}dt_bias": dt_bias, f"{prefix}raw_decay": raw_decay}
    return {"a_log": a_log, "raw_beta": raw_beta, **by_form}


def _rates(case: DeltaCase, random: Stream) -> Tensor:
    """How fast each head forgets."""
    heads = case.sizes["v_heads"]
    slow, fast = (torch.tensor(x)[random.integers(len(x), heads)] for x in (_SLOW, _FAST))
    share = 0.6 if case.max_query_len <= 4 else 0.2 if case.max_query_len <= 300 else 0.05
    return torch.where(random.uniform(heads) < share, slow, fast)


def _pick(random: Stream, *options: T) -> T:
    return options[int(random.integers(len(options), 1))]
