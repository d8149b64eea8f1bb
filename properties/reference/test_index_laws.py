"""Index helpers and the weight-name mapper."""

from itertools import product

import torch
from hypothesis import given
from hypothesis import strategies as st

from oracle import reference as ref
from properties.reference.drawing import assert_same, int32, rngs

small = st.integers(0, 4)
names = st.text("ab.", max_size=5)
tables = st.dictionaries(st.text("ab.", min_size=1, max_size=2), st.none() | names, max_size=3)
rule_sets = st.builds(ref.NameRules, tables, tables, tables, st.booleans())


@given(st.integers(0, 40), rngs, st.sampled_from([torch.int32, torch.int64]))
def test_inverting_a_permutation_is_argsort_and_an_involution(n, rng, dtype):
    permutation = torch.randperm(n, generator=rng, dtype=dtype)
    inverse = ref.inverse_permutation(permutation)
    assert inverse[permutation].tolist() == list(range(n))
    assert inverse.tolist() == sorted(range(n), key=permutation.__getitem__)
    assert_same(ref.inverse_permutation(inverse), permutation)


@given(st.lists(st.tuples(small, small, small), max_size=4))
def test_each_frame_of_a_grid_is_one_segment(grid):
    starts = ref.vision_cu_seqlens(int32(grid).reshape(-1, 3))
    assert starts[0] == 0
    assert_same(starts.diff(), int32(h * w for t, h, w in grid for _ in range(t)))


@given(small, small, st.integers(1, 3))
def test_position_ids_visit_every_cell_once_tile_by_tile(down, across, m):
    ids = ref.vision_position_ids(down * m, across * m, m)
    tiles = product(range(down), range(across), range(m), range(m))
    assert ids.tolist() == [[a * m + u, b * m + v] for a, b, u, v in tiles]
    assert sorted(map(tuple, ids.tolist())) == list(product(range(down * m), range(across * m)))


@given(st.lists(names), rule_sets)
def test_a_stream_of_weights_keeps_its_order_and_omits_dropped_names(listed, rules):
    mapped = [(ref.map_weight_name(name, rules), i) for i, name in enumerate(listed)]
    stream = ref.map_weights(((name, i) for i, name in enumerate(listed)), rules)
    assert list(stream) == [(name, i) for name, i in mapped if name is not None]


@given(names, rule_sets)
def test_the_three_tables_act_in_turn(name, rules):
    expected = name
    for table in ("substrings", "prefixes", "suffixes"):
        alone = ref.NameRules(**{table: getattr(rules, table)}, chained=rules.chained)
        expected = None if expected is None else ref.map_weight_name(expected, alone)
    assert ref.map_weight_name(name, rules) == expected


@given(names, names)
def test_an_empty_prefix_matches_every_name(name, new):
    assert ref.map_weight_name(name, ref.NameRules(prefixes={"": new})) == new + name
