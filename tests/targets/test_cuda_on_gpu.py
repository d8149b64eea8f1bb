"""What the `cuda` target offers beyond the cases that `oracle check` draws."""

import importlib

import pytest
import torch

import oracle
from oracle import reference
from oracle.core.formats import bits, saturate
from tests.skips import NO_NVRTC

pytest.importorskip("cuda.bindings", reason=NO_NVRTC)
cuda = importlib.import_module("oracle.targets.cuda")
pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")]

DEVICE = "cuda"
CODES = [torch.float8_e4m3fn, torch.float8_e5m2, torch.int8]


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def normal(*shape, dtype=torch.bfloat16, skew=0):
    """With a `skew`, neither the address nor the strides are aligned."""
    return torch.randn(*shape[:-1], shape[-1] + skew, device=DEVICE).to(dtype)[..., skew:]


def batch(lengths, heads=(4, 2), head_size=64, page_size=16, skew=0):
    width = -(-max(lengths) // page_size)
    pages = len(lengths) * width
    return {
        "q": normal(len(lengths), heads[0], head_size, skew=skew),
        "k_cache": normal(pages, page_size, heads[1], head_size, skew=skew),
        "v_cache": normal(pages, page_size, heads[1], head_size, skew=skew),
        "block_table": torch.randperm(pages, device=DEVICE).int().view(len(lengths), width),
        "seq_lens": torch.tensor(lengths, dtype=torch.int32, device=DEVICE),
        "scale": 0.25,
    }


def decode(given, max_seq_len, **hints):
    out = given["q"].new_empty(given["q"].shape)
    lse = out.new_empty(out.shape[:2], dtype=torch.float32)
    cuda.paged_attention(**given, out=out, lse=lse, max_seq_len=max_seq_len, **hints)
    return out, lse


@pytest.mark.parametrize(
    ("head_size", "page_size", "skew"), [(64, 16, 1), (37, 5, 0), (512, 16, 0)]
)
def test_decode_takes_unaligned_rows_and_unusual_heads(head_size, page_size, skew):
    given = batch([1, 70, 300], head_size=head_size, page_size=page_size, skew=skew)
    oracle.verify("paged_attention", decode(given, 300), **given)


@pytest.mark.parametrize("max_seq_len", [1, 300, 2**20])
def test_max_seq_len_is_only_a_hint(max_seq_len):
    given = batch([1, 2000, 300])
    oracle.verify("paged_attention", decode(given, max_seq_len), **given)


def with_queries(given, counts, skew=0):
    starts = torch.tensor([0, *counts], device=DEVICE).cumsum(0).int()
    return given | {
        "q": normal(sum(counts), *given["q"].shape[1:], skew=skew),
        "query_start": starts,
    }


@pytest.mark.parametrize(
    ("head_size", "page_size", "skew"), [(64, 16, 1), (37, 5, 0), (192, 256, 0), (320, 16, 0)]
)
def test_prefill_takes_unaligned_rows_and_unusual_heads(head_size, page_size, skew):
    given = batch([1, 70, 9, 300], head_size=head_size, page_size=page_size, skew=skew)
    given = with_queries(given, [1, 70, 0, 150], skew)
    oracle.verify("paged_attention", decode(given, 300), **given)


@pytest.mark.parametrize("max_query_len", [1, 2, None, 2**20])
@pytest.mark.parametrize("max_seq_len", [1, 2**20])
def test_max_query_len_is_only_a_hint(max_seq_len, max_query_len):
    given = with_queries(batch([1, 2000, 9, 300]), [1, 200, 0, 3])
    results = decode(given, max_seq_len, max_query_len=max_query_len)
    oracle.verify("paged_attention", results, **given)


@pytest.mark.parametrize("scale", [0.0, -0.25])
def test_prefill_takes_a_scale_that_is_not_positive(scale):
    given = with_queries(batch([300]), [200]) | {"scale": scale}
    flipped = given | {"q": given["q"] * scale * 4, "scale": 0.25}
    oracle.verify("paged_attention", decode(given, 300), **flipped)


@pytest.mark.parametrize(
    ("width", "value", "page_size"), [(576, 512, 64), (576, 512, 5), (96, 64, 16)]
)
def test_mla_takes_any_width_and_page(width, value, page_size):
    given = with_queries(batch([700, 9, 70], (16, 1), width, page_size), [1, 0, 3])
    given |= {"kv_cache": given.pop("k_cache")[:, :, 0], "scale": width**-0.5}
    del given["v_cache"]
    out = given["q"].new_empty(4, 16, value)
    cuda.mla_attention(**given, out=out, max_seq_len=700)
    oracle.verify("mla_attention", out, **given, value_size=value)


@pytest.mark.parametrize("factor", [2.0**-60, 2.0**60])
def test_queries_beyond_the_range_of_float16_meet_8_bit_keys(factor):
    given = batch([70, 300], head_size=128)
    given |= {name: given[name].to(torch.float8_e4m3fn) for name in ("k_cache", "v_cache")}
    scaled = given | {"q": given["q"] * factor, "scale": given["scale"] / factor}
    assert torch.equal(decode(scaled, 300)[0], decode(given, 300)[0])


def test_decode_takes_more_sequences_than_a_grid_has_rows():
    given = batch([1] * 70_000, heads=(1, 1), page_size=1)
    out, _ = decode(given, 1)
    assert torch.equal(out, given["v_cache"][given["block_table"][:, 0], 0])


def test_a_sequence_without_keys_gives_zero_and_no_mass():
    out, lse = decode(batch([0, 600]), 600)
    assert not out[0].any()
    assert lse[0].isneginf().all()


def test_v2_fills_the_partitions_that_have_keys_and_no_others():
    given = batch([1100, 512, 0, 513])
    for name in ("q", "k_cache"):  # whole numbers, so that the logits are exact
        given[name] = given[name].round()
    packed = reference.to_layout("x_packed", given["k_cache"], given["v_cache"])
    packed = given | dict(zip(("k_cache", "v_cache"), packed, strict=True))
    sums, peaks = torch.full((2, 4, 4, 3), torch.nan, device=DEVICE)
    parts, out = given["q"].new_full((4, 4, 3, 64), torch.nan), torch.empty_like(given["q"])
    cuda.paged_attention_v2(**packed, out=out, exp_sums=sums, max_logits=peaks, tmp_output=parts)

    expected = reference.decode_partitions(**given)
    used = expected.exp_sums > 0
    assert torch.equal(peaks[used].double(), expected.max_logits[used])
    assert all(buffer[~used].isnan().all() for buffer in (sums, peaks, parts))
    assert torch.equal(out[1], parts[1, :, 0])
    for r in range(3):  # each partition is the attention of a sequence of its own
        table = given["block_table"][:, 32 * r : 32 * (r + 1)]
        alone = {"block_table": table, "seq_lens": (given["seq_lens"] - 512 * r).clamp(0, 512)}
        state = parts[:, :, r], (peaks + sums.log())[:, :, r]
        oracle.verify("paged_attention", state, **given | alone)


@pytest.mark.parametrize("stored", CODES)
def test_every_float16_is_written_as_its_nearest_code(stored):
    x = torch.arange(-(2**15), 2**15, device=DEVICE).short().view(torch.float16).view(-1, 1, 64)
    k_cache, v_cache = torch.empty(2, len(x), 1, 1, 64, dtype=stored, device=DEVICE)
    cuda.cache_write(x, x, k_cache, v_cache, torch.arange(len(x), device=DEVICE))
    written, number = k_cache[:, 0], ~x.isnan()
    assert torch.equal(bits(written)[number], bits(saturate(x.float(), stored))[number])
    assert written.float()[~number].isnan().all() or stored == torch.int8


@pytest.mark.parametrize("stored", CODES)
def test_every_code_is_read_exactly(stored):
    given = batch([1] * 4, heads=(1, 1), page_size=1)
    codes = torch.arange(-128, 128, device=DEVICE).to(torch.int8).view(4, 1, 1, 64)
    given |= {"k_cache": torch.zeros_like(codes).view(stored), "v_cache": codes.view(stored)}
    expected = codes[given["block_table"][:, 0], 0].view(stored).bfloat16()
    out, finite = decode(given, 1)[0], expected.isfinite()
    assert torch.equal(out.isfinite(), finite)
    assert torch.equal(out[finite], expected[finite])


@pytest.mark.parametrize(("head_size", "skew"), [(64, 1), (37, 0)])
def test_the_write_and_the_norm_take_unaligned_rows(head_size, skew):
    key, value = normal(2, 5, 3, head_size, skew=skew)
    caches = normal(2, 4, 3, 3, head_size, skew=skew)
    before, slots = caches.clone(), torch.tensor([11, 0, -1, 4, 5], device=DEVICE)
    cuda.cache_write(key, value, *caches, slots)
    given = {"key": key, "value": value, "k_cache": before[0], "v_cache": before[1]}
    oracle.verify("cache_write", tuple(caches), **given, slots=slots)

    q_weight, k_weight = normal(2, head_size, skew=skew)
    rest = {"q_weight": q_weight, "k_weight": k_weight, "eps": 1e-6, "k_eps": 1e-3}
    q, k = key.clone(), value.clone()
    cuda.qk_norm(key, value, **rest)
    oracle.verify("qk_norm", (key, value), q=q, k=k, **rest)


def test_x_packed_pages_swap_out_to_pinned_memory_and_back():
    cache = normal(6, 2, 8, 16, 8)
    host, before = torch.zeros(3, *cache.shape[1:], dtype=cache.dtype).pin_memory(), cache.clone()
    cuda.copy_pages(cache, host, torch.tensor([[5, 0], [1, 2]], device=DEVICE))
    cuda.copy_pages(host, cache, torch.tensor([[0, 3], [2, 4]], device=DEVICE))
    assert torch.equal(cache, before[[0, 1, 2, 5, 1, 5]])
