"""Attention whose output is quantised to e4m3."""

import pytest
import torch

import oracle
from tests.support import first_violation, paged

CODES = {
    "right": lambda out, scale: (out / scale).clamp(-448, 448),
    "rounds first": lambda out, scale: (out.bfloat16().float() * (1 / scale)).clamp(-448, 448),
    "multiplies": lambda out, scale: (out * scale).clamp(-448, 448),
    "never saturates": lambda out, scale: (out / scale).where(out.abs() <= 464 * scale, torch.nan),
    "saturates at 240": lambda out, scale: (out / scale).clamp(-240, 240),
}


def attention(way):
    @oracle.kernel("paged_attention", dtypes=["bfloat16"], head_sizes=[32])
    def attend(q, k_cache, v_cache, block_table, seq_lens, output_scale):
        out = paged(q.float(), k_cache, v_cache, block_table, seq_lens)[0].float()
        if output_scale is None:
            return out.to(q.dtype)
        return CODES[way](out, output_scale).to(torch.float8_e4m3fn)

    return attend


@pytest.mark.parametrize("way", CODES)
def test_only_the_saturated_quotient_is_right(way):
    assert (first_violation(attention(way), 40) is None) == (way in ("right", "rounds first"))


def test_verify_takes_the_scale():
    cache, table, lengths = torch.ones(1, 16, 1, 32).half(), torch.zeros(1, 1).int(), torch.ones(1)
    call = {"q": cache[0, :1], "k_cache": cache, "v_cache": cache, "block_table": table}
    codes = torch.full((1, 1, 32), 4.0).to(torch.float8_e4m3fn)
    oracle.verify("paged_attention", codes, **call, seq_lens=lengths.int(), output_scale=0.25)
    with pytest.raises(AssertionError):
        oracle.verify("paged_attention", codes, **call, seq_lens=lengths.int(), output_scale=0.5)
