"""Each kind of attention fault gets its own account, and a mere resemblance gets none."""

import math

import pytest
import torch

from oracle.tools.zoo import slips
from oracle.tools.zoo.attention import (
    ATTENTION,
    ATTENTION_8,
    MLA,
    PARTITIONED,
    SPARSE,
    WITH_LSE,
    WRITE_ATTENTION,
)
from oracle.tools.zoo.slips import changed, rounded
from tests.explain.planting import explained, words

CASE = {
    "dtype": "bfloat16",
    "heads": (1, 1),
    "head_size": 32,
    "page_size": 16,
    "query_lens": (1,),
    "seq_lens": (16,),
}
LOGITS = {"probe": "ladder", "peak": 4.0, "seq_lens": (5,)}
TWO = {"query_lens": (2,), "seq_lens": (3,)}
FP8 = {**LOGITS, "cache_dtype": "float8_e4m3fn", "k_scale": 0.3, "v_scale": 0.7}
IDLE = ATTENTION_8.but(ignored_scales=["k_scale", "v_scale"])
LOW = {"probe": "plateau", "peak": 12_000.0, "heads": (48, 1)}
ONE_VALUE = {"probe": "normal", "seq_lens": (1,)}
WINDOW = {"window": 1, "seq_lens": (2,)}


def one_more_key(s):
    return [
        (seq, first, count, length + bool(length % 16)) for seq, first, count, length in s.batch
    ]


def stale_batch(s):
    starts = s.query_start.tolist()
    every = [
        (i, starts[i], starts[i + 1] - starts[i], n) for i, n in enumerate(s.seq_lens.tolist())
    ]
    return [(seq, first, count, length or 4) for seq, first, count, length in every if count > 0]


def last_of_a_full_page(s):
    return s.visible & ((s.j < s.length - 1) | (s.length % s.page_rows > 0))


# fmt: off
FAULTS = [
    ("missed-key: The last key of a full page is not attended. Query 0 saw keys 0..14 and should"
     " see 0..15 (key 15: page 0, row 15).", ATTENTION, {"visible": last_of_a_full_page}, {}),
    ("missed-key: The last key of every page", ATTENTION,
     {"visible": lambda s: s.visible & (s.row < 15)}, {}),
    ("missed-key: The oldest key of the window", ATTENTION,
     {"near": lambda s: s.behind < s.window - 1}, {"window": 2, "seq_lens": (2,)}),
    ("missed-key: The cached prefix", ATTENTION,
     {"visible": lambda s: s.visible & (s.j >= s.length - s.count)}, TWO),
    ("missed-key: Keys that the query should see are not attended. Query 0 saw keys 0..6, 8..15",
     ATTENTION, {"visible": lambda s: s.visible & (s.j != 7)}, {}),
    ("missed-key: Keys that the query should see are not attended. Query 0 saw keys 0..332, 334..",
     ATTENTION, {"visible": lambda s: s.visible & (s.j != 333)}, {"seq_lens": (600,)}),
    # On two keys and a window of one, the next three faults give the same output.
    ("ignored-window", ATTENTION, {"window": None}, WINDOW),
    ("extra-key: The window is one key too wide", ATTENTION,
     {"near": lambda s: s.behind <= s.window}, WINDOW),
    # All of this probe's values are alike, so the key shows only as garbage.
    ("extra-key: The window is one key too wide", ATTENTION,
     {"near": lambda s: s.behind <= s.window},
     {**WINDOW, "probe": "level", "outside_window": "large", "seed": 3}),
    ("extra-key: The whole page in which", ATTENTION,
     {"near": lambda s: s.entry >= (s.p - s.window + 1) // s.page_rows}, WINDOW),
    ("extra-key: The next key", ATTENTION, {"past": lambda s: s.behind >= -1}, TWO),
    ("ignored-causal", ATTENTION, {"causal": False}, TWO),
    ("misordered-causal", ATTENTION, {"p": lambda s: s.i[:, None]}, TWO),
    ("extra-key: Keys past the end", ATTENTION,
     {"mass": lambda s: s.mass + -s.length % 16 * (-s.peak).exp()}, {"seq_lens": (3,)}),
    ("leaked-slot: A slot past the end of the sequence is attended. Query 0 gives page 0, row 3",
     ATTENTION, {"batch": one_more_key}, {"seq_lens": (3,)}),
    ("leaked-slot: V of a slot past the end", ATTENTION,
     {"rows": lambda s: s.rows + slips.times_zero(slips.page_tail(s, s.v_view))},
     {"seq_lens": (3,), "unused": "nan"}),
    ("leaked-slot: K of a slot left of the window", ATTENTION,
     {"logits": lambda s: s.capped + s.visible.float().log()}, {**WINDOW, "outside_window": "nan"}),
    ("wrong-page", ATTENTION, {"page": lambda s: (s.page[0] + s.entry) % len(s.k_view)},
     {"seq_lens": (70,), "page_seed": 1}),
    ("wrong-page", ATTENTION, {"entry": lambda s: s.entry % 2}, {"seq_lens": (33,)}),
    ("head-mapping: Query heads are paired with the wrong KV heads", ATTENTION,
     {"kv_head_mapping": lambda s: torch.arange(4) % 2}, {"heads": (4, 2)}),
    ("head-mapping: A head gets the sink", ATTENTION, {"sinks": lambda s: s.sinks.flip(0)},
     {"heads": (2, 1), "sinks": (1.0, 3.0)}),
    ("misordered-kv", ATTENTION, {"values": lambda s: s.keys}, {}),
    ("ignored-scale", ATTENTION, {"scale": None}, {**LOGITS, "scale": 0.5}),
    ("effective-scale: The scale is that of a head padded to 128", ATTENTION.but(without="scale"),
     {"softmax_scale": 128**-0.5}, {**LOGITS, "head_size": 80}),
    ("effective-scale: The scale is 1.25", ATTENTION,
     {"scaled": lambda s: s.scaled * 1.25}, LOGITS),
    ("ignored-softcap", ATTENTION, {"softcap": None}, {**LOGITS, "softcap": 2.5}),
    ("misordered-softcap: The cap is applied before the scale", ATTENTION,
     {"capped": lambda s: s.scale * s.softcap * (s.dots / s.softcap).tanh()},
     {**LOGITS, "softcap": 5.0}),
    ("misordered-softcap: The cap is applied after the mask", ATTENTION,
     {"logits": lambda s: s.logits.clamp(min=-s.softcap), "safe_values": lambda s: s.values},
     {**TWO, "softcap": 1.0}),
    ("ignored-alibi-slopes", ATTENTION, {"alibi_slopes": None}, {"alibi_slopes": (0.5,)}),
    ("misordered-alibi: The ALiBi bias has the wrong sign", ATTENTION, {"bias": lambda s: -s.bias},
     {"alibi_slopes": (0.5,)}),
    ("misordered-alibi: The ALiBi bias is 0 at the first key", ATTENTION,
     {"bias": lambda s: s.alibi_slopes[:, None, None] * s.j},
     {"alibi_slopes": (0.25,), "sinks": (2.0,)}),
    # The sink should leave almost nothing, so the right bound is tiny beside the kernel's rounding.
    ("misordered-alibi: The ALiBi bias is 0 at the first new token",
     ATTENTION.but(numerics={"weights": "float8_e4m3fn"}),
     {"bias": lambda s: s.alibi_slopes[:, None, None] * (s.j - s.length + s.count),
      "weights": lambda s: rounded(s.weights, torch.float8_e4m3fn)},
     {"query_lens": (21,), "seq_lens": (1100,), "head_size": 112, "probe": "census",
      "alibi_slopes": (0.65,), "sinks": (7.5,)}),
    # With weights in fp8 the bound is so wide that other mistakes fit, unless the heads are alike.
    ("head-mapping: A head gets the ALiBi slope",
     ATTENTION.but(numerics={"weights": "float8_e4m3fn"}),
     {"alibi_slopes": lambda s: s.alibi_slopes.flip(0)},
     {"heads": (4, 1), "query_lens": (2,), "seq_lens": (2,),
      "alibi_slopes": (0.625, 0.0625, 0.3125, 0.875), "sinks": (2.0, 99.0, 99.0, -2.25)}),
    # So steep a slope leaves no weight to the keys beyond the window's own tile.
    ("ignored-window", ATTENTION, {"window": None}, {**WINDOW, "alibi_slopes": (0.75,)}),
    ("misordered-alibi: The positions of the ALiBi bias are rounded to bfloat16", ATTENTION,
     {"bias": lambda s: s.alibi_slopes[:, None, None]
        * (s.j.bfloat16().int() - s.p.bfloat16().int())},
     {"alibi_slopes": (0.5,), "seq_lens": (300,)}),
    ("ignored-sinks", ATTENTION, {"sinks": None}, {"sinks": (2.0,)}),
    ("misordered-sinks: The sink is counted more than once. Query 0 counted it 2", ATTENTION,
     {"sink": lambda s: s.sink + math.log(2)}, {"sinks": (2.0,)}),
    # So small a scale levels the logits, as adding splits of one key without their maxima does.
    ("idle-k-scale: k_scale is applied", IDLE, {},
     {**LOGITS, "page_size": 1, "seq_lens": (2,), "idle_scales": {"k_scale": 2**-7}}),
    ("idle-v-scale: v_scale is applied", IDLE, {"k_scale": 1},
     {**LOGITS, "idle_scales": {"k_scale": 0.25, "v_scale": 0.25}}),
    ("idle-v-scale: k_scale and v_scale are applied", IDLE, {},
     {**LOGITS, "idle_scales": {"k_scale": 0.25, "v_scale": 4.0}}),
    ("ignored-k-scale:", ATTENTION_8, {"k_scale": 1}, FP8),
    # With k_scale at 1, the next two faults give the same output.
    ("ignored-v-scale", ATTENTION_8, {"v_scale": 1}, {**FP8, "k_scale": 1.0}),
    ("misordered-scales: V is scaled by k_scale", ATTENTION_8, {"v_scale": lambda s: s.k_scale},
     {**FP8, "k_scale": 1.0}),
    ("dropped-lanes: Lanes 64..79 are left out", ATTENTION,
     {"queries": lambda s: changed(s.queries, (..., slice(64, None)))},
     {"head_size": 80, "probe": "normal"}),
    ("missing-rescale: Splits of 16 are added", ATTENTION,
     {"partition_size": 16, "masses": lambda s: s.sums}, {"probe": "weights", "seq_lens": (40,)}),
    ("lse-base: The LSE is in base 2. lse_base=2", WITH_LSE, {"lse_base": 2}, {}),
    ("lse-value: The LSE lacks the maximum", WITH_LSE,
     {"row_lse": lambda s: s.mass.log().T}, LOGITS),
    ("overflow", ATTENTION, {"peaks": lambda s: 0 * s.peaks},
     {"probe": "needle", "peak": 120.0}),
    ("overflow", ATTENTION, {"peaks": lambda s: s.peaks.clamp(min=0)}, LOW),
    ("extra-key: The mask is a finite number", ATTENTION,
     {"logits": lambda s: s.logits.masked_fill(~s.visible, -1e4)}, {**LOW, **WINDOW}),
    ("leaked-slot-scratch", PARTITIONED,
     {"rows": lambda s: s.rows + slips.times_zero(s.tmp_output[s.seq])},
     {"query_lens": (1, 1), "seq_lens": (17, 1), "partition_size": 16}),
    ("narrow-arithmetic: The denominator is summed in too few bits", ATTENTION,
     {"partition_size": 4096, "sums": lambda s: slips.serial_sum(s.exps, torch.bfloat16)},
     {"seq_lens": (270,)}),
    ('narrow-arithmetic: The arithmetic is narrower', ATTENTION,
     {"weights": lambda s: rounded(s.weights, torch.float8_e4m3fn)},
     {"probe": "weights", "dtype": "float16"}),
    ("missed-key: The last key of a full page", WRITE_ATTENTION,
     {"visible": last_of_a_full_page}, {}),
    ("missed-key: Keys that the query", MLA, {"visible": lambda s: s.visible & (s.j != 7)},
     {"head_size": 48}),
    ("ignored-num-seqs", ATTENTION.but("num_seqs"), {"batch": stale_batch},
     {"padding_seqs": 2, "padding_tail": "stale", "query_lens": (3,)}),
    ("missed-key: Keys that the query should see are not attended. Query 0 saw no key", ATTENTION,
     {"visible": lambda s: s.visible & (s.j % 3 > 0)}, {"seq_lens": (1,)}),
    ("ignored-topk-indices", SPARSE, {"topk_indices": None}, {"topk": 3}),
]

LOOKALIKES = {
    "every other lane 1% too large": (
        {"rows": lambda s: s.rows * (1 + torch.arange(s.head) % 2 / 100)}, {"dtype": "float16"}),
    "one key at half its weight": (
        {"logits": lambda s: s.logits - math.log(2) * (s.j == s.length - 1)}, {}),
    "the best key alone, which any huge scale would give": (
        {"logits": lambda s: s.logits.masked_fill(s.logits < s.logits.max(), -math.inf)}, LOGITS),
    "a wrong page, on pages of one key": (
        {"entry": lambda s: 0 * s.entry}, {"page_size": 1, "seq_lens": (2,)}),
    "K from a wrong page, which happens to hold NaN": (
        {"stored_k": lambda s: s.stored_k[0 * s.j]}, {**WINDOW, "outside_window": "nan"}),
    "a clamp for a cap": (
        {"capped": lambda s: s.scaled.clamp(-s.softcap, s.softcap)}, {**LOGITS, "softcap": 2.5}),
    "logits that are bent, not scaled": (
        {"scaled": lambda s: s.scaled * (1 + s.scaled.abs() / 8)}, LOGITS),
    "a NaN with the bits of poison": (
        {"rows": lambda s: torch.full_like(s.rows, -1, dtype=torch.int32).view(torch.float32)}, {}),
    "a value that is lost while its key counts": (
        {"values": lambda s: changed(s.values, -1)}, {}),
}
# fmt: on


@pytest.mark.parametrize(
    ("expected", "plain", "hooks", "fields"), FAULTS, ids=[f[0][:50] for f in FAULTS]
)
def test_a_planted_fault_gets_its_account(expected, plain, hooks, fields):
    assert words(explained(plain, hooks, CASE | fields)).startswith(expected)


@pytest.mark.parametrize("name", LOOKALIKES)
def test_a_fault_that_only_resembles_an_account_gets_none(name):
    hooks, fields = LOOKALIKES[name]
    assert explained(ATTENTION, hooks, CASE | fields) is None


def test_the_remedy_names_the_operands_when_exact_ones_pass():
    hooks = {"values": lambda s: rounded(s.values, torch.bfloat16)}
    found = explained(ATTENTION, hooks, CASE | {"dtype": "float16", **ONE_VALUE})
    assert found.remedy == 'numerics={"operands": "bfloat16"}'


def test_a_base_that_changes_with_the_length_has_no_remedy():
    hooks = {"row_lse": lambda s: s.row_lse / (math.log(2) if s.length <= 16 else 1)}
    found = explained(WITH_LSE, hooks, CASE)
    assert (found.cause, found.remedy) == ("lse-base", None)


def test_without_calls_one_output_can_be_enough():
    fields = CASE | {"probe": "normal", "window": 5, "heads": (4, 2), "seq_lens": (400,)}
    found = explained(ATTENTION, {"near": lambda s: s.behind <= s.window}, fields, calls=False)
    assert "one key too wide" in words(found)


def test_without_calls_two_causes_that_fit_alike_give_silence():
    assert explained(ATTENTION, {"window": None}, CASE | WINDOW, calls=False) is None
