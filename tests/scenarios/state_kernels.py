"""Kernels of recurrent layers: right ones, and some that are right only on a single call."""

import torch

import oracle
from oracle.reference.delta import delta_rule

SMALL = {"device": "cpu", "dtypes": ["float32"], "heads": [(2, 1)], "head_sizes": [16]}
SEEN = {}


def _scan(rows, start, first, end):
    out, state = delta_rule(*(each[first:end] for each in rows), start)
    return out.float(), state


@oracle.kernel("delta_rule", **SMALL)
def chunks(q, k, v, beta, log_decay, state, state_slots, query_start, has_state):
    rows, out, starts = (q, k, v, beta, log_decay), torch.empty_like(v), query_start.tolist()
    for slot, known, first, end in zip(state_slots, has_state, starts, starts[1:], strict=False):
        start = state[slot] if known else torch.zeros_like(state[slot])
        out[first:end], state[slot] = _scan(rows, start, first, end)
    return out


@oracle.kernel("delta_rule", **SMALL)
def decodes(q, k, v, beta, log_decay, state, state_slots):
    everyone = torch.ones(len(q), dtype=torch.bool)
    return chunks(q, k, v, beta, log_decay, state, state_slots, torch.arange(len(q) + 1), everyone)


@oracle.kernel("delta_rule", **SMALL, supports=lambda drafts: 2 < drafts < 6)
def drafts(q, k, v, beta, log_decay, state, draft_slots, num_accepted, query_start):
    rows, out, starts = (q, k, v, beta, log_decay), torch.empty_like(v), query_start.tolist()
    for slots, count, first, end in zip(
        draft_slots, num_accepted, starts, starts[1:], strict=False
    ):
        now = state[slots[count - 1]]
        for slot, row in zip(slots, range(first, end), strict=False):
            out[row : row + 1], now = _scan(rows, now, row, row + 1)
            state[slot] = now
    return out


@oracle.kernel("causal_conv", device="cpu", dtypes=["float32"])
def convolves_drafts(x, weight, state, state_slots, query_start, has_state, num_accepted):
    out, columns, starts = torch.empty_like(x), weight.shape[1] - 1, query_start.tolist()
    for seq, (slot, first, end) in enumerate(zip(state_slots, starts, starts[1:], strict=False)):
        past = state[slot, :, num_accepted[seq] - 1 :][:, :columns]
        h = torch.cat([past if has_state[seq] else torch.zeros_like(past), x[first:end].T], 1)
        out[first:end] = (h.unfold(1, columns + 1, 1) * weight[:, None]).sum(2).T
        state[slot, :, : h.shape[1] - 1] = h[:, 1:]
    return out


@oracle.kernel("delta_rule", **SMALL, assumes=["finite_unused_slots"])
def clears_a_slot_once(q, k, v, beta, log_decay, state, state_slots, query_start, has_state):
    """A slot that it has seen is taken to hold a state."""
    seen = SEEN.setdefault(state.data_ptr(), set())
    known = has_state | torch.tensor([slot in seen for slot in state_slots.tolist()])
    seen.update(state_slots.tolist())
    return chunks(q, k, v, beta, log_decay, state, state_slots, query_start, known)


@oracle.kernel("delta_rule", **SMALL)
def keeps_its_own_copy(q, k, v, beta, log_decay, state, state_slots, query_start, has_state):
    """So it misses a state that the engine copies into a slot."""
    own = SEEN.setdefault(state.data_ptr(), {})
    for slot in own.keys() & state_slots.tolist():
        state[slot] = own[slot]
    out = chunks(q, k, v, beta, log_decay, state, state_slots, query_start, has_state)
    own.update({slot: state[slot].clone() for slot in state_slots.tolist()})
    return out


@oracle.kernel("delta_rule", **SMALL, supports=lambda drafts: 2 < drafts < 6)
def never_rolls_back(q, k, v, beta, log_decay, state, draft_slots, num_accepted, query_start):
    """It goes on from the last draft that it stored."""
    last, firsts = SEEN.setdefault(state.data_ptr(), {}), draft_slots[:, 0].tolist()
    counts = [last.get(x, n) if n > 1 else 1 for x, n in zip(firsts, num_accepted, strict=True)]
    last.update(zip(firsts, query_start.diff().tolist(), strict=True))
    return drafts(q, k, v, beta, log_decay, state, draft_slots, counts, query_start)
