"""The delta rule is a memory of values under keys, and a pool keeps it from call to call."""

import functools
from itertools import accumulate

import torch
from hypothesis import given
from hypothesis import strategies as st

from oracle.reference.delta import delta_gates, delta_rule
from oracle.reference.state import over_pool
from properties.reference.drawing import assert_close, assert_same, int32, normal, rngs

lengths = st.lists(st.integers(0, 4), min_size=1, max_size=4)
scan = functools.partial(delta_rule, l2norm=True)
SLOT = 4, 3, 5  # v_heads, V, K


def rows_of(rng, tokens, by_channel=False):
    """4 heads on 2 of q and k."""
    return {
        "q": normal(rng, tokens, 2, 5),
        "k": normal(rng, tokens, 2, 5),
        "v": normal(rng, tokens, 4, 3),
        "beta": 2 * normal(rng, tokens, 4).sigmoid(),
        "log_decay": -normal(rng, tokens, 4, *[5] * by_channel).abs(),
    }


def cut(rows, first, end):
    return {name: x[first:end] for name, x in rows.items()}


@given(rngs, st.integers(0, 7), st.booleans())
def test_a_sequence_can_be_cut_anywhere(rng, at, by_channel):
    rows, state = rows_of(rng, 7, by_channel), normal(rng, *SLOT)
    whole, first = scan(**rows, state=state), scan(**cut(rows, 0, at), state=state)
    second = scan(**cut(rows, at, 7), state=first.state)
    assert_close((torch.cat([first.out, second.out]), second.state), tuple(whole))


@given(rngs, st.lists(st.tuples(*[st.integers(0, 2)] * 2, st.booleans()), min_size=1, max_size=9))
def test_one_hot_keys_make_a_dictionary(rng, steps):
    keys, queries, writes = map(torch.tensor, zip(*steps, strict=True))
    v, entries, found = normal(rng, len(steps), 1, 2), {}, []
    for value, (key, query, write) in zip(v, steps, strict=True):
        entries |= {key: value} if write else {}
        found.append(entries.get(query, 0 * value))
    q, k, beta = torch.eye(3)[queries, None], torch.eye(3)[keys, None], writes[:, None].double()
    got = delta_rule(q, k, v, beta, 0 * beta, torch.zeros(1, 2, 3), scale=1.0)
    assert_close(got.out, torch.stack(found))


@given(rngs)
def test_equal_decays_by_channel_are_one_decay(rng):
    rows, state = rows_of(rng, 4), normal(rng, *SLOT)
    spread = rows | {"log_decay": rows["log_decay"][..., None].expand(-1, -1, 5)}
    assert_close(scan(**spread, state=state), scan(**rows, state=state))


@given(rngs, st.booleans())
def test_a_row_of_the_state_shrinks_by_the_slowest_decay_at_least(rng, by_channel):
    """The running bound rests on this."""
    rows, state = rows_of(rng, 1, by_channel), normal(rng, *SLOT)
    after = scan(**rows | {"v": 0 * rows["v"]}, state=state).state
    slowest = torch.atleast_3d(rows["log_decay"])[0].amax(1, keepdim=True).exp()
    assert (after.norm(dim=2) <= slowest * state.norm(dim=2)).all()


@given(rngs, st.sampled_from([None, -5.0]))
def test_raw_gates_keep_within_their_limits_and_fall_as_the_raw_decay_rises(rng, least):
    a_log, dt_bias, raw = normal(rng, 4), normal(rng, 4), 300 * normal(rng, 6, 4).sort(0).values
    beta, log_decay = delta_gates(a_log, dt_bias, raw, raw, max_beta=2, min_log_decay=least)
    assert ((beta >= 0) & (beta <= 2) & (log_decay <= 0) & (log_decay >= (least or -1e9))).all()
    assert (log_decay.diff(dim=0) <= 0).all()


@given(rngs, st.sampled_from([None, -5.0]))
def test_each_channel_gets_the_decay_that_a_head_would(rng, least):
    a_log, dt_bias, raw = normal(rng, 4), normal(rng, 4, 3), 8 * normal(rng, 6, 4, 3)
    _, by_channel = delta_gates(a_log, dt_bias, raw, raw[..., 0], min_log_decay=least)
    _, by_head = delta_gates(a_log, dt_bias[:, 2], raw[..., 2], raw[..., 0], min_log_decay=least)
    assert_close(by_channel[..., 2], by_head)


@given(rngs, lengths)
def test_a_batch_gives_what_each_sequence_gives_alone_and_changes_no_other_slot(rng, lens):
    starts, seqs = list(accumulate(lens, initial=0)), len(lens)
    rows, pool = rows_of(rng, starts[-1] + 2), normal(rng, seqs + 2, *SLOT)
    slots, has_state = torch.randperm(seqs + 2, generator=rng)[:seqs], normal(rng, seqs) > 0
    slots[normal(rng, seqs) > 1] = -1
    batch = {"query_start": int32(starts), "has_state": has_state, "padding_slot": -1}
    got = over_pool(scan, rows, pool, slots, **batch)
    expected = pool.clone()
    for s, slot in enumerate(slots.tolist()):
        if lens[s] and slot >= 0:
            alone = scan(**cut(rows, *starts[s : s + 2]), state=pool[slot] * has_state[s])
            assert_close(got.out[starts[s] : starts[s + 1]], alone.out)
            expected[slot] = alone.state
    assert_same(got.state, expected)


@given(rngs, st.integers(1, 3))
def test_to_draft_accept_some_and_go_on_is_to_run_the_accepted_tokens_alone(rng, accepted):
    drafted, later, pool = rows_of(rng, 3), rows_of(rng, 3), normal(rng, 5, *SLOT)
    batch = {"state_slots": int32([[4, 0, 2]]), "query_start": int32([0, 3])}
    first = over_pool(scan, drafted, pool, **batch, num_accepted=int32([2]))
    second = over_pool(scan, later, first.state, **batch, num_accepted=int32([accepted]))
    kept = {name: torch.cat([x[:accepted], later[name]]) for name, x in drafted.items()}
    alone = scan(**kept, state=pool[0])
    assert_close((second.out, second.state[2]), (alone.out[accepted:], alone.state))
