"""The search finds each fault in the ops around attention, and its cause or its smallest case."""

from pathlib import Path

import pytest

from oracle.engine import run
from oracle.engine.listener import Listener
from oracle.engine.settings import Settings

# The cause, the start of the smallest case, and the remedy.
EXPECTED = {
    "merge_in_another_base": ("lse-base", "1 token, 1 head of 32", "lse_base=2"),
    "merge_of_two_empty_sides": ("empty-both", "1 token", 'assumes=["no_empty_sequences"]'),
    "merge_without_a_maximum": ("overflow", "1 token", None),
    "merge_that_drops_a_light_side": ("wrong-value-wide-gap", "", ...),
    "merge_of_a_dense_lse": ("strided-lse-b", "2 tokens", 'assumes=["dense_inputs"]'),
    "norm_with_a_fixed_eps": ("ignored-eps", "1 row, width 1,", None),
    "norm_of_undeclared_gemma": ("ignored-weight-offset", "1 row", "weight_offset=1"),
    "norm_of_8192_lanes": ("output-gain-by-row", "1 row, width 8,", None),
    "rope_in_one_style": ("ignored-interleaved", "1 token", None),
    "rope_at_short_positions": ("wrapped-offset", "1 token", None),
    "rope_of_one_run": ("ignored-positions", "2 tokens", None),
    "write_before_rope": ("misordered-write", "1 token", None),
    "rope_write_that_skips_padding": ("padding-slot", "0 tokens, 1 padding row", ...),
    "copy_backwards": ("misordered-pairs", "1 pair", None),
    "copy_by_a_dict": ("unwritten-output", "2 pairs", None),
    "copy_with_short_offsets": ("big-pool", "1 pair", 'assumes=["small_pool"]'),
    "split_in_undeclared_zigzag": ("cp-mode", "", 'cp_mode="zigzag"'),
    "split_without_the_remainder": ("unequal-shards", "3 tokens", 'assumes=["even_shards"]'),
    "gather_in_rank_order": ("contiguous-shards", "4 tokens", None),
    # Its first failure is a wrong count. On [1, 1] the symptom is another: a wrong shape.
    "query_lens_that_restart": ("restarted-count", "query_lens [1, 3], rank 0 of 2", None),
    "query_lens_of_one_block": ("wrong", "", None),
    "page_size_from_8192": ("wrong-value", "max_model_len 8,192", None),
    "min_page_size_of_the_whole_table": ("wrong-value", "", None),
    "max_seqs_of_whole_pages": ("rounded-down", "max_model_len 3, page_size 2", None),
    "page_bytes_without_packing": ("missing-padding-heads", "page_size 1, kv_heads 1", None),
}


@pytest.fixture(scope="module")
def first_finding():
    """One set of workers serves every kernel, and each search stops at its first finding."""
    settings = Settings(effort="quick", jobs=1, fail_fast=True)
    with run.session(settings) as (_, finder):
        found = finder.candidates([str(Path(__file__).with_name("around_wrong.py"))])
        candidates = {each.report.name: each for each in found}
        assert set(candidates) == set(EXPECTED)

        def search(name):
            run.search(candidates[name], Listener())
            return candidates[name].report.findings[0]

        yield search


@pytest.mark.parametrize("name", EXPECTED)
def test_a_fault_is_found_and_named(first_finding, name):
    finding, (cause, smallest, remedy) = first_finding(name), EXPECTED[name]
    assert finding.cause.startswith(cause)
    assert finding.smallest.startswith(smallest)
    assert remedy in (..., finding.remedy)
    if name == "rope_write_that_skips_padding":  # an unturned token resembles one at position 0
        assert "position" not in finding.headline
    if name == "query_lens_of_one_block":
        assert "257 sequences" in finding.smallest
