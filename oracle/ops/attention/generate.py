"""Draws an attention case's features and magnitudes, each so that ignoring it would show."""

from __future__ import annotations

import math
from collections.abc import Sequence
from random import Random

import torch

from oracle.core.aim import Aim
from oracle.core.formats import Precision, as_float32, limits
from oracle.core.op import Config
from oracle.core.paged.case import Lengths
from oracle.core.sizes import Size, chance, edgy
from oracle.ops.attention.case import MAX_LOGIT, PADDING_TAILS, A

# How often each probe is drawn, and the sizes of logit that suit it.
PEAKS: dict[str, tuple[int, tuple[float, ...]]] = {
    "census": (20, (1,)),
    "needle": (20, (9, 12, 12, 16, 24, 120)),
    "ladder": (18, (1, 2, 4, 4, 8, 8, 14, 30, 60, 110, 200, 1000, 18_000)),
    "weights": (9, (0.5, 1, 1, 2, 3)),
    "normal": (9, (1, 1, 2, 4, 8)),
    "plateau": (7, (20, 110, 200, 1000, 5000, 12_000, 18_000)),
    "constant": (6, (1,)),
    "sink": (4, (6, 9, 12, 15, 19)),
    "level": (3, (4, 30, 300, 2000)),
    "outliers": (3, (1, 3, 10)),
    "cancel": (2, (1,)),
}


def with_empty_sequences(
    rng: Random, lengths: list[Lengths], *, ragged: bool, keyless_rows: bool
) -> list[Lengths]:
    """Add what a padded batch holds: sequences without queries, without keys, or both."""
    kinds = [(0, 0), (0, 0), (0, edgy(rng, 40))] if ragged else []
    if keyless_rows and all(new == 1 for new, _ in lengths):
        kinds += [(1, 0), (1, 0)]
    lengths = list(lengths)
    for _ in range(rng.choice((1, 1, 2, 3)) if kinds else 0):
        lengths.insert(rng.randint(0, len(lengths)), rng.choice(kinds))
    return lengths


def with_padding(rng: Random, case: A, *, ragged: bool) -> A:
    """Add sequences and rows past `num_seqs`."""
    seqs = rng.choice((1, 2, 3, 8))
    if not ragged:
        return case.but(padding_seqs=seqs, padding_rows=seqs * case.max_query_len)
    rows, tail = rng.choice((0, 1, 5, 16)), rng.choice(PADDING_TAILS)
    return case.but(padding_seqs=seqs, padding_rows=rows, padding_tail=tail)


def with_features(rng: Random, case: A, config: Config, scale: bool) -> A:
    """Draw the scale if it is named, and the features that the configuration switches on."""
    if scale and chance(rng, 0.7):
        factor = rng.choice((rng.uniform(0.4, 2.5), rng.uniform(0.8, 1.25)))
        scales = (factor * case.head_size**-0.5,) * 3 + (1.0, 0.0625, 1 / case.head_size, 2.0)
        case = case.but(scale=as_float32(rng.choice(scales)))
    for index in range(len(case.masks)):  # a mask may be drawn to suit those before it
        case = case.masks[index].draw(rng, case, config)
    if case.window and isinstance(rng, Aim) and rng.beside:  # each of its lengths must show
        case = case.but(window=max(case.window, case.max_seq_len))
    if config.get("softcap"):
        case = case.but(softcap=rng.choice((30.0, 50.0, 1.0, 2.5, 5.0, 10.0, 20.0, 0.75)))
    if config.get("alibi_slopes"):
        case = case.but(alibi_slopes=_slopes(rng, case))
    return case


def with_declared(rng: Random, case: A, windows: Sequence[int], softcaps: Sequence[float]) -> A:
    """Keep to the values that a kernel lists, since it is compiled for each."""
    if case.window and windows:
        hiding = [size for size in windows if size < case.max_seq_len]
        case = case.but(window=rng.choice(hiding or windows))
    if case.softcap and softcaps:
        case = case.but(softcap=rng.choice(softcaps))
    return case


def with_values(rng: Random, case: A, precision: Precision, size: Size) -> A:
    """Draw the probe and the magnitudes, within what the declared arithmetic can hold."""
    probe = rng.choices(list(PEAKS), [weight for weight, _ in PEAKS.values()])[0]
    if size.edge is not None:
        long = case.max_seq_len > 256  # among so many keys, only a census shows one too many
        probe = "census" if long else ("weights", "census", "needle")[size.edge % 3]
    elif isinstance(rng, Aim) and rng.beside:  # it may be the only case with these lengths
        probe = "weights"
    elif size.extreme and chance(rng, 0.25):  # large cases are few, and a census sees the most
        probe = "census"
    peak = rng.choice(PEAKS[probe][1])
    if any(mask.irregular for mask in case.masks) and (probe == "needle" or chance(rng, 0.15)):
        probe, peak = rng.choice(("edge", "edge", "needle")), rng.choice(PEAKS["needle"][1])
    if case.softcap and probe in ("ladder", "plateau", "weights") and chance(rng, 0.6):
        peak = case.softcap * rng.choice((0.3, 0.5, 1, 1, 2, 4, 50, 100, 300))
    dense = probe in ("weights", "normal", "level", "outliers")  # whose logits reach 6 peaks
    peak = min(peak, (MAX_LOGIT / 8 if dense else 0.9 * MAX_LOGIT))
    k_gain, v_gain = _gain(rng, case, precision, 2.0**6), _gain(rng, case, precision, 2.0**13)
    # Equal values add up, so large ones overflow a sum that is kept in float16.
    adds_up = probe in ("constant", "cancel", "level", "plateau") and not case.quantised
    if adds_up and case.dtype == "float16" and precision.sums.largest > 2**16 and case.seed % 4:
        v_gain = min(2.0**13, precision.largest / 8)
    if case.alibi_slopes:  # which takes up to half of the range of logits
        peak = min(peak, MAX_LOGIT / (16 if dense else 2))
    # What q can carry of a logit. K must carry the rest.
    room = precision.largest / 4 * case.softmax_scale * case.k_scale
    if peak > room * k_gain and not case.quantised:
        k_gain = min(2.0**6, precision.largest / 8)
    peak = min(peak, room * k_gain if precision.sums.largest > 2**16 else room / 64)
    return case.but(probe=probe, peak=as_float32(peak), k_gain=k_gain, v_gain=v_gain)


def with_sinks(rng: Random, case: A) -> A:
    """Sinks that compete with the keys: a sink far from their LSE takes all or nothing."""
    total = rng.choice([total for _, total in case.lengths if total])
    crowd = math.log(len(case.key_range(total - 1, total)))
    peak = min(case.peak, case.softcap or case.peak)

    def sink() -> float:
        centre = rng.choice((0, crowd, crowd, crowd, peak, peak, -peak, -8, 100))
        return -math.inf if chance(rng, 0.02) else round(64 * (centre + rng.uniform(-2, 2))) / 64

    sinks = torch.tensor([sink() for _ in range(case.q_heads)], dtype=torch.float64)
    # Models keep their sinks in bfloat16, and some kernels take no others.
    return case.but(sinks=tuple((sinks.bfloat16() if case.seed % 2 else sinks).tolist()))


def with_quantised_q(rng: Random, case: A) -> A:
    """A `q_scale` that brings the queries into the range of the cache's dtype."""
    size = case.peak / (case.softmax_scale * case.k_gain * case.k_scale)
    one_hot = case.probe in ("ladder", "plateau", "sink")
    pointed = case.probe in ("needle", "edge")
    size /= 1 if one_hot else case.head_size if pointed else case.head_size**0.5 / 4
    stored = min(limits(case.stored)[1], 448) / rng.choice((1.1, 2, 4))
    return case.but(q_scale=as_float32(size / stored * rng.uniform(1, 1.5)))


def _slopes(rng: Random, case: A) -> tuple[float, ...]:
    """Distinct slopes: the usual geometric series, or gentle ones that leave old keys in play."""
    heads, steepest = case.q_heads, min(1.0, MAX_LOGIT / 2 / case.max_seq_len)
    if chance(rng, 0.4):
        slopes = [2 ** (-8 * (head + 1) / heads) for head in range(heads)]
    else:
        top = rng.choice((1.0, 0.25, 8 / case.max_seq_len, 2 / case.max_seq_len))
        slopes = [top * rng.uniform(0.1, 1) for _ in range(heads)]
    return tuple(as_float32(float(f"{min(slope, steepest):.6g}")) for slope in slopes)


def _gain(rng: Random, case: A, precision: Precision, most: float) -> float:
    """The size of stored values. Some leave float16's range, where the dtype has a wider one."""
    if case.quantised:
        top = limits(case.stored)[1] if case.formats[0].plain else 448
        return rng.choice((28.0, 28.0, 100.0) if top == 127 else (1.0, 1.0, 0.0625, 16.0, top / 4))
    if not chance(rng, 0.3) or precision.sums.largest < 2**16:
        return 1.0
    wide = precision.largest > 2**16 and precision.tiny < 2**-100 and limits(case.stored)[1] > 2**16
    gains = (0.01, 12.0, most, most, *((2.0**-30, 1e5, 2.0**40) if wide else (0.125,)))
    return min(rng.choice(gains), precision.largest / 8)
