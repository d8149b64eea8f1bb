"""Faults in one part of a kernel: in one result, in one of q and k, or on one path."""

import pytest
import torch

import oracle
from oracle.core.explain.hypotheses import IN_PART
from oracle.tools.zoo import delta, mamba
from oracle.tools.zoo.attention import ATTENTION, MLA, WITH_LSE
from oracle.tools.zoo.caches import WRITE
from oracle.tools.zoo.faults.mrope import MROPE
from oracle.tools.zoo.rows import NORM, ROPE
from tests.explain.planting import bench_for, explained, words

HEAD = {"dtype": "bfloat16", "heads": (1, 1), "head_size": 32}
ROWS = {**HEAD, "tokens": 1}
TURNED = {**ROWS, "rotary_factor": 0.75, "max_position": 9, "order": "same"}
STEP = {**ROWS, "query_lens": (1,), "unused": "stale", "state_dtype": "float32", "probe": "normal"}
DELTA = {**STEP, "value_size": 16, "given": ("beta", "log_decay")}
KEYS = {**HEAD, "page_size": 16, "query_lens": (1,)}


def undecayed_state(s):
    return s.incoming + s.x[s.rows].transpose(0, 1).float().mT @ s.keys


def from_the_last_querys_tile(s):
    return (s.behind < s.window) & (s.j >= (s.length - s.window) // 128 * 128)


def oldest_keys_if_split(s):
    return (s.j < s.window + s.window % 2) if s.window > 32 else s.behind < s.window


def log2_in_the_merge(s):
    parts = s.peaks + s.sums.log()
    largest = parts.amax(2)
    return (largest + (parts - largest[..., None]).exp().sum(2).log2()).T


def rotary_lanes_unscaled(s):
    return s.keys.where(torch.arange(s.head) < s.value_size, s.keys / s.k_scale)


def three_tokens_before_a_tile(s):
    token, tap = torch.arange(len(s.windows))[:, None, None], torch.arange(s.weight.shape[1])
    return s.windows * ((token < 64) | (token % 64 + tap - tap[-1] >= -3))


def decayed_once_more(s):
    return s.final * s.log_decay[s.end - 1].exp()[:, None, None]


# fmt: off
FAULTS = [
    ("missed-key: Keys that should be masked are attended in place of others. With", ATTENTION,
     {"near": oldest_keys_if_split}, {**KEYS, "seq_lens": (34,), "window": 33}),
    ("lse-base: The merge of splits adds a log2", WITH_LSE,
     {"split": 64, "row_lse": log2_in_the_merge}, {**KEYS, "seq_lens": (100,)}),
    ("ignored-k-scale: k_scale is ignored in the rotary lanes",
     MLA.but("k_scale", cache_dtypes=["auto", "fp8"]),
     {"keys": rotary_lanes_unscaled, "values": lambda s: s.values * s.k_scale},
     {**KEYS, "head_size": 96, "seq_lens": (2,), "probe": "ladder", "peak": 4.0,
      "cache_dtype": "float8_e4m3fn", "k_scale": 2**-5, "v_scale": 2**-5}),
    ("lost-state: Each later chunk of 64 sees only the last 3", mamba.CONV,
     {"windows": three_tokens_before_a_tile}, {"dtype": "bfloat16", "tokens": 65,
      "query_lens": (65,), "channels": 2, "width": 5, "probe": "whole_numbers"}),
    ("wrong-decay: The stored state has decayed too much", mamba.STEPWISE,
     {"final": decayed_once_more}, {**STEP, "state_size": 4}),
    ("missed-key: Keys before the tile of 128 in which the last query's window", ATTENTION,
     {"near": from_the_last_querys_tile},
     {**KEYS, "query_lens": (2,), "seq_lens": (129,), "window": 1}),
    ("stray-write-padding: A slot of -1 is not skipped", WRITE,
     {"slots": lambda s: s.slots.clamp(min=0)},
     {**HEAD, "page_size": 1, "query_lens": (0,), "seq_lens": (0,), "padding": (0,)}),
    ("wrong-divisor: The sum of squares is divided by 4, not by 3", NORM,
     {"mean": lambda s: s.total / (1 << (s.width - 1).bit_length())}, {**ROWS, "head_size": 3}),
    ("misordered-pairs: Lane i is paired with lane i + head / 2", ROPE,
     {"halves": lambda s: (slice(12), slice(16, 28))}, TURNED),
    ("misordered-pairs: The last lanes of a head turn", ROPE,
     {"halves": lambda s: (slice(8, 20), slice(20, 32))}, TURNED),
    ("stale-state", delta.STEPWISE, {"has_state": None},
     {**DELTA, "probe": "dictionary", "fresh": (0,)}),
    ("wrong-slot-read", delta.STEPWISE, {"held": lambda s: s.state[s.seq].float()},
     {**DELTA, "null_slot": True}),
    ("ignored-decay: The decay is ignored. That gives `state` on sequences of these lengths",
     mamba.CHUNKED, {"final": undecayed_state}, {**STEP, "state_size": 4}),
]
# fmt: on


@pytest.mark.parametrize(
    ("expected", "plain", "hooks", "fields"), FAULTS, ids=[f[0][:50] for f in FAULTS]
)
def test_a_planted_fault_gets_its_account(expected, plain, hooks, fields):
    assert words(explained(plain, hooks, fields)).startswith(expected)


@pytest.mark.parametrize(("parts", "remedy"), [("qk", "weight_offset=1"), ("k", None)])
def test_a_convention_is_offered_only_if_both_q_and_k_follow_it(parts, remedy):
    found = explained(NORM, {"gain": lambda s: s.gain + (s.part in parts)}, ROWS)
    assert (found.cause, found.remedy) == ("ignored-weight-offset", remedy)
    assert ("in k alone" in words(found)) == (parts == "k")


def test_a_rotation_that_is_wrong_in_k_alone_is_named():
    found = explained(ROPE, {"part": _backwards_for_k}, TURNED)
    assert found.cause == "misordered-sin"
    assert "in k alone" in words(found)


def _backwards_for_k(s):
    s.sin = -s.sin if s.part == "k" else s.sin
    return s.part


@pytest.mark.parametrize(("longest", "hedged"), [(2**20, False), (17, True)])
def test_an_account_says_when_it_holds_only_in_some_calls(longest, hedged):
    def without_the_first_key(s):
        return s.visible & ((s.j > 0) | (s.length > longest) | torch.tensor(s.length == 1))

    found = explained(ATTENTION, {"visible": without_the_first_key}, {**KEYS, "seq_lens": (16,)})
    assert (found.cause, IN_PART in found.details) == ("missed-key", hedged)


@pytest.mark.parametrize(("options", "listed"), [({}, True), ({"weight_offset": 1}, False)])
def test_a_weight_offset_that_is_taken_and_not_declared_is_listed_as_untested(options, listed):
    op = bench_for(NORM.but("weight_offset", **options), {}).op
    assert ("weight_offset" in op.untested()) == listed


def first_finding(name):
    report = oracle.check(f"oracle.tools.zoo:{name}", fail_fast=True, jobs=1)
    return report.kernels[0].findings[0]


def test_a_feature_is_not_blamed_if_other_cases_fail_without_it():
    finding = first_finding("splits_not_rescaled")
    said = " ".join([finding.headline, *finding.details])
    assert "only with" not in said and "without regard to their maxima" in said


@pytest.mark.parametrize(
    ("name", "cause"),
    [("sinks_read_as_float32", "weight-dtype"), ("conv_leaves_out_the_oldest_tap", "dropped-taps")],
)
def test_a_mere_resemblance_is_not_named_and_gets_no_waiver(name, cause):
    finding = first_finding(name)
    assert (finding.cause, finding.remedy) == (cause, None)


def test_a_kernel_that_copes_with_most_padding_is_offered_no_waiver_for_it():
    finding = first_finding("stale_rows_to_8192")
    assert (finding.kind, finding.remedy) == ("wrong value", None)


def test_a_rule_about_tiles_names_a_tile_of_which_it_is_true():
    def lost_past_128(s):
        return s.visible & ((s.j < s.length - 1) | torch.tensor(s.length % 128 != 1))

    found = explained(ATTENTION, {"visible": lost_past_128}, {**KEYS, "seq_lens": (129,)})
    assert "tile of 128" in found.headline


def test_pairs_that_turn_by_another_axis_are_named():
    hooks = {"axes": lambda s: s.axes.where(torch.arange(len(s.axes)) != 1, 2)}
    found = explained(
        MROPE, hooks, {**ROWS, "tokens": 9, "sections": (8, 4, 4), "max_position": 40}
    )
    assert found.cause == "wrong-sections"
    assert "1 of the 16 do. Pair 1 turns by width, and should turn by time." in found.details


def test_a_state_that_loses_the_sign_of_a_zero_is_offered_its_waiver():
    sizes = {
        "dtype": "bfloat16",
        "seed": 1,
        "tokens": 3,
        "channels": 64,
        "width": 4,
        "query_lens": (3,),
    }
    found = explained(mamba.CONV, {"kept": lambda s: s.kept + 0}, {**sizes, "probe": "hollow"})
    assert (found.cause, found.remedy) == ("signed-zero", 'assumes=["unsigned_zeros"]')
