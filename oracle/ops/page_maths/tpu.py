"""The TPU's page maths, and where each formula changes its answer."""

from __future__ import annotations

from collections.abc import Mapping
from random import Random
from types import MappingProxyType

from oracle.core.op import Config, Explanation
from oracle.core.sizes import HEAD_SIZES, PAGE_SIZES, chance, edgy
from oracle.ops.page_maths.op import LIMITS, PageMaths
from oracle.reference import page_maths
from oracle.reference.page_maths import TPU_LANES, TPU_TABLE_ENTRIES, next_power_of_2, round_up
from oracle.spec.definition import op

_ROUNDED_DOWN = Explanation("rounded-down", "A quotient that must be rounded up is rounded down.")
_NO_THRESHOLD = Explanation("missing-threshold", "The page size does not fall to 16 past 8,192.")
_BARE_HEADS = Explanation("missing-padding-heads", "The heads are not padded to whole words.")
_BARE_LANES = Explanation("missing-padding-lanes", "A head is not padded to a multiple of 128.")


def _without_threshold(max_model_len: int) -> int:
    return page_maths.tpu_page_size(min(max_model_len, 8192))


def _floored_page_size(max_model_len: int, max_seqs: int) -> int:
    return next_power_of_2(max_model_len // (TPU_TABLE_ENTRIES // max_seqs))


def _floored_seqs(max_model_len: int, page_size: int) -> int:
    return TPU_TABLE_ENTRIES // max(max_model_len // page_size, 1)


def _bare_heads(page_size: int, kv_heads: int, head_size: int, bits: int) -> int:
    return page_size * 2 * kv_heads * round_up(head_size, TPU_LANES) * bits // 8


def _bare_lanes(page_size: int, kv_heads: int, head_size: int, bits: int) -> int:
    return page_maths.tpu_page_bytes(page_size, kv_heads, TPU_LANES, bits) * head_size // TPU_LANES


def _beside(rng: Random, threshold: int) -> int:
    return threshold + rng.choice((0, 1, -1, 0, 1))


def _count(rng: Random, most: int) -> int:
    """Every order of magnitude alike: beside a power of two, a round number, or any."""
    power = 1 << rng.randrange(most.bit_length())
    count = rng.randint(power, 2 * power)
    rounded = round(count, 1 - len(str(count)))
    return max(min(rng.choice((_beside(rng, power), power, count, count, rounded)), most), 1)


def _length(rng: Random) -> int:
    return _count(rng, rng.choice((2**14, 2**18, LIMITS["max_model_len"])))


def _page_size(rng: Random, most: int) -> int:
    return rng.choice(PAGE_SIZES) if chance(rng, 0.5) else _count(rng, most)


@op
class TpuPageSize(PageMaths):
    name = "tpu_page_size"
    arguments = ("max_model_len",)
    formula = page_maths.tpu_page_size
    mistakes = MappingProxyType({_NO_THRESHOLD: _without_threshold})

    def draw_arguments(self, rng: Random, config: Config) -> Mapping[str, int]:
        return {"max_model_len": edgy(rng, 2**14, 128) if chance(rng, 0.4) else _length(rng)}


@op
class TpuMinPageSize(PageMaths):
    name = "tpu_min_page_size"
    arguments = ("max_model_len", "max_seqs")
    formula = page_maths.tpu_min_page_size
    mistakes = MappingProxyType({_ROUNDED_DOWN: _floored_page_size})

    def draw_arguments(self, rng: Random, config: Config) -> Mapping[str, int]:
        seqs = _count(rng, rng.choice((2**11, TPU_TABLE_ENTRIES)))
        full = _beside(rng, TPU_TABLE_ENTRIES // seqs << rng.randrange(13))  # just fills a row
        fits = full <= LIMITS["max_model_len"] and chance(rng, 0.6)
        return {"max_model_len": full if fits else _length(rng), "max_seqs": seqs}


@op
class TpuMaxSeqs(PageMaths):
    name = "tpu_max_seqs"
    arguments = ("max_model_len", "page_size")
    formula = page_maths.tpu_max_seqs
    mistakes = MappingProxyType({_ROUNDED_DOWN: _floored_seqs})

    def draw_arguments(self, rng: Random, config: Config) -> Mapping[str, int]:
        page_size = config.get("page_size") or _page_size(rng, 4096)
        pages = _count(rng, TPU_TABLE_ENTRIES)
        full = _beside(rng, rng.choice((pages, TPU_TABLE_ENTRIES // pages)) * page_size)
        fits = full <= LIMITS["max_model_len"] and chance(rng, 0.6)
        return {"max_model_len": full if fits else _length(rng), "page_size": page_size}


@op
class TpuPageBytes(PageMaths):
    name = "tpu_page_bytes"
    arguments = ("page_size", "kv_heads", "head_size", "bits")
    formula = page_maths.tpu_page_bytes
    mistakes = MappingProxyType({_BARE_HEADS: _bare_heads, _BARE_LANES: _bare_lanes})

    def draw_arguments(self, rng: Random, config: Config) -> Mapping[str, int]:
        lanes = _beside(rng, TPU_LANES * rng.randint(1, 8))
        heads = [kv_heads for _, kv_heads in self.options.heads]
        return {
            "page_size": _page_size(rng, rng.choice((1024, LIMITS["page_size"]))),
            "kv_heads": rng.choice(heads or (rng.randint(1, 17), _count(rng, 128))),
            "head_size": rng.choice((rng.choice((*HEAD_SIZES, 576)), lanes, _count(rng, 1024))),
            "bits": rng.choice((32, 32, 16, 16, 16, 8, 8, 8, 4, 4, 4, 2, 1)),
        }
