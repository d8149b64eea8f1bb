"""Kernels that misbehave in every way that the engine must survive."""

import ctypes
import itertools
import os
import sys
import time

import torch

import oracle
from tests.engine.lighter import lighten
from tests.support import norm, paged

lighten()

SMALL = {"device": "cpu", "dtypes": ["bfloat16"], "head_sizes": [32], "heads": [(2, 1)]}
norm_kernel = oracle.kernel("qk_norm", **SMALL)
calls = itertools.count(1)
remembered = {}


def right(q, k, q_weight, k_weight):
    return norm(q, q_weight, 1e-6), norm(k, k_weight, 1e-6)


def when(condition, misdeed):
    """A right norm that does something else first, for some numbers of tokens."""

    def normalise(q, k, q_weight, k_weight):
        if condition(len(q)):
            misdeed()
        return right(q, k, q_weight, k_weight)

    return norm_kernel(normalise)


def fail(error):
    raise error


def chatter():
    torch.set_default_dtype(torch.float16)
    print('{"answer": null}', "x" * 100_000)
    os.write(2, b"\xff\x1b[2J")


prints = when(lambda tokens: True, chatter)
raises = when(lambda tokens: tokens > 8, lambda: fail(ValueError("[bold]too\x1b[2J many")))
exits = when(lambda tokens: tokens > 8, lambda: sys.exit(0))
vanishes = when(lambda tokens: tokens == 9, lambda: os._exit(0))
segfaults = when(lambda tokens: tokens == 9, lambda: ctypes.string_at(0))
hangs = when(lambda tokens: tokens == 3, lambda: time.sleep(1000))
always_out_of_memory = when(lambda tokens: True, lambda: fail(torch.OutOfMemoryError("full")))
sometimes_out_of_memory = when(lambda tokens: tokens > 50, lambda: torch.empty(2**50))
out_of_memory_when_large = when(lambda tokens: tokens > 6000, lambda: torch.empty(2**50))
refuses_all = when(lambda tokens: True, lambda: fail(oracle.Unsupported("not today")))
refuses_some = when(lambda tokens: tokens % 2, lambda: fail(oracle.Unsupported("odd")))


@norm_kernel
def slow(q, k, q_weight, k_weight):
    time.sleep(0 if len(q) < 10 else 2.5 if len(q) < 15 else 1000)
    return right(q, k, q_weight, k_weight)


@norm_kernel
def wrong_shape(q, k, q_weight, k_weight):
    return [x.flatten(1) for x in right(q, k, q_weight, k_weight)]


@norm_kernel
def wrong_dtype(q, k, q_weight, k_weight):
    return [x.float() for x in right(q, k, q_weight, k_weight)]


@norm_kernel
def wrong_count(q, k, q_weight, k_weight):
    return *right(q, k, q_weight, k_weight), q


@norm_kernel
def changes_its_weight(q, k, q_weight, k_weight):
    results = right(q, k, q_weight, k_weight)
    q_weight[3] += 1
    return results


@norm_kernel
def rarely_wrong(q, k, q_weight, k_weight):
    return right(q, k, q_weight * (2 if next(calls) % 23 == 0 else 1), k_weight)


@norm_kernel
def never_the_same(q, k, q_weight, k_weight):
    q, k = right(q, k, q_weight, k_weight)
    q[-1, -1, next(calls) % 7] += 5
    return q, k


@norm_kernel
def adds_to_fresh_memory(q, k, q_weight, k_weight):
    q, k = right(q, k, q_weight, k_weight)
    return q + torch.empty(q.shape).clamp(-3, 3).nan_to_num(1).to(q.dtype), k


@norm_kernel
def caches_by_shape(q, k, q_weight, k_weight):
    return right(q, k, remembered.setdefault(q.shape, q_weight.clone()), k_weight)


@oracle.kernel("qk_norm", **SMALL)
def keeps_its_first_eps(q, k, q_weight, k_weight, eps):
    eps = remembered.setdefault("eps", eps)
    return norm(q, q_weight, eps), norm(k, k_weight, eps)


@oracle.kernel(
    "qk_norm", **SMALL | {"head_sizes": [32, 80]}, supports=lambda head_size: head_size == 32
)
def refuses_a_declared_size(q, k, q_weight, k_weight):
    return right(q, k, q_weight, k_weight)


@oracle.kernel("qk_norm", device="cpu", dtypes=["bfloat16"])
def powers_of_two_only(q, k, q_weight, k_weight):
    assert q.shape[2].bit_count() == 1
    return right(q, k, q_weight, k_weight)


@oracle.kernel("qk_norm", device="xpu")
def needs_another_device(q, k, q_weight, k_weight):
    return right(q, k, q_weight, k_weight)


@norm_kernel
def misspelt(q, k, q_wieght, k_weight):
    return right(q, k, q_wieght, k_weight)


def _three_faults(q, k_cache, v_cache, block_table, seq_lens, window):
    if len(seq_lens) == 5:
        raise IndexError("five")
    window = window + 1 if window and window > 20 else window
    out, _ = paged(q, k_cache, v_cache, block_table, seq_lens, window=window)
    return out + 0 * v_cache[block_table[:, 0].long(), -1, :1]  # perhaps an unused slot


ATTENTION = SMALL | {"page_sizes": [16]}
three_faults = oracle.kernel("paged_attention", **ATTENTION, assumes=["finite_outside_window"])(
    _three_faults
)


@oracle.kernel("paged_attention", **ATTENTION)
def wraps_at_2_to_the_31(q, k_cache, v_cache, block_table, seq_lens):
    offsets = (block_table.long() * v_cache.stride(0)).int()
    table = block_table.where(offsets >= 0, 0)
    return paged(q, k_cache, v_cache, table, seq_lens)
