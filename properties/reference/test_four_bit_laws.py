"""NVFP4, int4 and scales that are powers of two: what comes back is near what went in."""

import torch
from hypothesis import given
from hypothesis import strategies as st

from oracle.reference import dynamic_scales, four_bits

NEARLY = 1 + 2.0**-16


@st.composite
def rows(draw):
    """Three rows of a multiple of 32 lanes, which may lean to one side."""
    source = torch.Generator().manual_seed(draw(st.integers(0, 2**31)))
    noise = torch.randn(3, 32 * draw(st.integers(1, 6)), generator=source, dtype=torch.float64)
    return (noise + draw(st.sampled_from([0, 5, -5]))) * 2.0 ** draw(st.integers(-2, 6))


@given(rows(), st.floats(0.5, 2))
def test_nvfp4_errs_by_half_of_its_widest_step(x, scale):
    codes, block_scales = four_bits.to_nvfp4(x, scale)
    error = (four_bits.from_nvfp4(codes, block_scales, scale) - x).abs()
    assert (error <= NEARLY * scale * block_scales.double().repeat_interleave(16, 1)).all()


@given(rows())
def test_int4_errs_by_half_a_step_and_keeps_0_exact(x):
    x[:, 0] = 0
    codes, scales = four_bits.to_int4(x)
    back = four_bits.from_int4(codes, scales)
    assert ((back - x).abs() <= NEARLY**8 * scales[:, None] / 2).all()
    assert not back[:, 0].any()


@given(rows())
def test_a_rotation_can_be_undone_and_scales_products_by_its_block(x):
    signs, block = x[2].sign(), four_bits.hadamard_block(x.shape[1])
    turned = four_bits.rotate(x, signs)
    torch.testing.assert_close(four_bits.unrotate(turned, signs), x)
    torch.testing.assert_close(turned @ turned.T, block * x @ x.T)


@given(rows())
def test_a_power_of_two_puts_each_blocks_peak_in_the_top_octave(x):
    codes, exponents = dynamic_scales.to_microscaled(x, 32)
    assert (codes.float().abs().unflatten(1, (-1, 32)).amax(2) >= 224).all()
    error = (dynamic_scales.from_microscaled(codes, exponents) - x).abs()
    assert (error <= NEARLY * x.abs().amax() / 16).all()
