"""Accounts of wrong cache writes and norms."""

import pytest
import torch

from oracle.tools.zoo.caches import WRITE, WRITE_8
from oracle.tools.zoo.rows import NORM
from oracle.tools.zoo.slips import changed, rounded
from tests.explain.planting import explained, words

SIZES = {"dtype": "bfloat16", "heads": (2, 2), "head_size": 48}
TOKENS = {**SIZES, "page_size": 16, "query_lens": (2,), "seq_lens": (2,)}
FP8 = {**TOKENS, "cache_dtype": "float8_e4m3fn", "k_scale": 0.3, "probe": "ties"}
INT8 = {**FP8, "cache_dtype": "int8"}
ROWS = {**SIZES, "tokens": 1}
SMALL = {**ROWS, "exponents": (-10, -10)}

# fmt: off
FAULTS = [
    ("stray-write-padding: A slot of -1 wraps round to the last slot", WRITE,
     {"live": lambda s: torch.ones_like(s.live)}, {**TOKENS, "padding": (0,)}),
    ("wrong-slot: A token is written to the wrong slot. K of row 0, head 0, landed in slot 1",
     WRITE, {"slot": lambda s: s.slot + 1}, TOKENS),
    ("wrong-slot: A token is written to the wrong head", WRITE,
     {"new_v": lambda s: s.new_v.flip(1)}, TOKENS),
    ("unwritten-output: Part of stored_key is not written. stored_key[1, :, :]", WRITE,
     {"token": lambda s: s.token[:1]}, TOKENS),
    ("dropped-lanes: Each head is stored as 0 from element 32", WRITE,
     {"new_v": lambda s: changed(s.new_v, (..., slice(32, None)))}, TOKENS),
    ("misordered-kv", WRITE,
     {"writes": lambda s: [(s.k_view, s.new_v), (s.v_view, s.new_k)]}, TOKENS),
    # With v_scale at 1, the next two faults store the same.
    ("ignored-k-scale", WRITE_8, {"k_scale": 1.0}, FP8),
    ("misordered-scales: K is divided by V's", WRITE_8, {"k_scale": lambda s: s.v_scale}, FP8),
    ("misordered-scales: K is multiplied", WRITE_8, {"ratio": lambda s: s.x * s.x_scale}, FP8),
    ("missing-saturation", WRITE_8, {"clamped": lambda s: s.ratio}, INT8),
    ("wrong-saturation: Values are clamped to 448", WRITE_8,
     {"clamped": lambda s: s.ratio.clamp(-448, 448)}, {**FP8, "cache_dtype": "float8_e5m2"}),
    ("truncation: Values are rounded toward zero", WRITE_8,
     {"code": lambda s: s.clamped.to(torch.int8)}, INT8),
    ("truncation: Values are rounded down", WRITE_8,
     {"code": lambda s: s.clamped.floor().to(torch.int8)}, INT8),
    ("narrow-arithmetic: Each value is rounded to bfloat16", WRITE_8,
     {"ratio": lambda s: rounded(s.ratio, torch.bfloat16)}, FP8),
    ("ignored-eps: eps is not added", NORM, {"epsilon": 0.0}, SMALL),
    ("ignored-eps: The kernel's eps is 1e-05. eps=1e-05", NORM.but(without="eps", eps=1e-6),
     {"epsilon": 1e-5}, SMALL),
    # With eps at its default, the next two faults give the same output.
    ("ignored-k-eps", NORM.but("k_eps"), {"k_eps": None}, {**SMALL, "k_eps": 1e-4}),
    ("ignored-eps: eps is ignored", NORM.but("k_eps"), {"epsilon": 1e-6}, {**SMALL, "k_eps": 1e-4}),
    ("misordered-eps: eps is added outside", NORM,
     {"inverse": lambda s: 1 / (s.mean.sqrt() + s.epsilon)}, SMALL),
    ("misordered-weights", NORM, {"k_weight": lambda s: s.q_weight}, ROWS),
    ("ignored-weight:", NORM, {"gain": 1.0}, ROWS),
    ("ignored-weight-offset: The kernel multiplies by 1 + weight. weight_offset=1", NORM,
     {"gain": lambda s: s.gain + 1}, ROWS),
    ("wrong-divisor: The sum of squares is divided by 64", NORM,
     {"mean": lambda s: s.total / 64}, ROWS),
    ("wrong-divisor: The sum of squares is divided by 47", NORM,
     {"mean": lambda s: s.total / 47}, {**ROWS, "dtype": "float16"}),
    ("centring", NORM, {"x": lambda s: s.x - s.x.mean(-1, keepdim=True)}, ROWS),
    ("norm-across-heads", NORM, {"mean": lambda s: s.mean.mean(1, keepdim=True)}, ROWS),
    ("dropped-lanes: The sum of squares leaves out lanes 32..", NORM,
     {"squares": lambda s: changed(s.squares, (..., slice(32, None)))}, ROWS),
    ("overflow: The squares overflow float16", NORM,
     {"squares": lambda s: rounded(s.squares, torch.float16)}, {**ROWS, "exponents": (9, 9)}),
    ("narrow-arithmetic", NORM, {"x": lambda s: rounded(s.x, torch.bfloat16)},
     {**ROWS, "dtype": "float16"}),
]

LOOKALIKES = {
    "a clamp at the wrong limit": (WRITE_8, {"clamped": lambda s: s.ratio.clamp(-320, 320)}, FP8),
    "a clamp one code short": (WRITE_8, {"clamped": lambda s: s.ratio.clamp(-127, 127)}, INT8),
    "a scale 1% off": (WRITE_8, {"ratio": lambda s: s.ratio * 0.99}, INT8),
    "zeros for a token": (WRITE, {"new_k": lambda s: changed(s.new_k, 1)}, TOKENS),
    "a gain 0.3% off, which coarser numerics would cover": (
        NORM, {"gain": lambda s: s.gain * 1.003}, {**ROWS, "dtype": "float16"}),
    "a mean of absolute values": (
        NORM, {"mean": lambda s: s.x.abs().mean(-1, keepdim=True) ** 2}, ROWS),
}
# fmt: on


@pytest.mark.parametrize(
    ("expected", "plain", "hooks", "fields"), FAULTS, ids=[f[0][:50] for f in FAULTS]
)
def test_a_planted_fault_gets_its_account(expected, plain, hooks, fields):
    assert words(explained(plain, hooks, fields)).startswith(expected)


@pytest.mark.parametrize("name", LOOKALIKES)
def test_a_fault_that_only_resembles_an_account_gets_none(name):
    assert explained(*LOOKALIKES[name]) is None
