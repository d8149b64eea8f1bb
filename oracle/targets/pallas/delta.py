"""What the TPU's and the GPU's decode steps of the delta rule share."""

from oracle.declare import UsageError
from oracle.targets.pallas.buckets import Array

STATE_OPTIONS = {"padding_slot": -1, "max_beta": 2}


def require_one_step(q: Array, v: Array, state: Array, state_slots: Array) -> None:
    (seqs, k_heads, key_size), (_, heads, value_size) = q.shape, v.shape
    fits = len(v) == len(state_slots) == seqs and state.shape[1:] == (heads, value_size, key_size)
    if not fits or heads % k_heads:
        shapes = f"q {q.shape}, v {v.shape}, state {state.shape} and slots {state_slots.shape}"
        raise UsageError(f"{shapes} are not one token a sequence, in whole groups of heads")
