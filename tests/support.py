"""Plain kernels, and a way to try them in this process."""

import math

import torch

from oracle.core import registry
from oracle.core.caller import Caller
from oracle.core.violation import Violation
from oracle.declare import declaration
from oracle.engine.worker.plan import Plan
from oracle.engine.worker.runner import Runner
from oracle.runtimes.frameworks import FRAMEWORKS

INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32}


def plan_of(kernel, seed=0):
    """The quick plan of an interpreted kernel: every kind of case, and all of them small."""
    return Plan(registry.bind(declaration(kernel)), "standard", seed, interpreted=True)


def first_violation(kernel, cases=80):
    """Run the start of a plan on the CPU. None if every case passes."""
    plan = plan_of(kernel)
    runner = Runner(FRAMEWORKS[plan.op.options.framework]("cpu"), lambda case: None)
    judged = 0
    for index in range(cases):
        case = plan.case(index)
        assert plan.op.parse(case.to_json()) == case
        if not plan.op.refusal(case):
            judged += 1
            try:
                plan.laws[plan.law(index)].check(Caller(plan.op, runner), case)
            except Violation as violation:
                return violation
    assert judged > cases * 0.9
    return None


def dense(q, k, v, *, scale=None, window=None, causal=True, picked=None):
    """Attention of one sequence in float32: (out, lse). Keys that no query sees may be NaN."""
    group = q.shape[1] // k.shape[1]
    k, v = (x.float().repeat_interleave(group, 1) for x in (k, v))
    behind = (torch.arange(len(k) - len(q), len(k))[:, None] - torch.arange(len(k))).to(q.device)
    seen = ((behind >= 0) | (not causal)) & (behind < (window or math.inf))
    seen = seen if picked is None else seen & picked
    z = torch.einsum("qhd,khd->hqk", q.float(), k) * (scale or q.shape[2] ** -0.5)
    z = z.masked_fill(~seen, -math.inf)
    v = v.where(seen.any(0)[:, None, None], 0)
    return torch.einsum("hqk,khd->qhd", z.softmax(-1), v), z.logsumexp(-1).T


def gather(cache, pages, length):
    """The first rows of these pages of an NHD cache."""
    used = pages[: -(-length // cache.shape[1])].long()
    return cache.view(INTEGERS[cache.itemsize])[used].view(cache.dtype).flatten(0, 1)[:length]


def paged(
    q,
    k_cache,
    v_cache,
    block_table,
    seq_lens,
    query_start=None,
    *,
    k_scale=1,
    v_scale=1,
    **features,
):
    """Paged attention: (out, lse)."""
    starts = range(len(seq_lens) + 1) if query_start is None else query_start.tolist()
    out = torch.zeros(*q.shape[:2], v_cache.shape[-1], device=q.device)
    lse = torch.zeros(q.shape[:2], device=q.device)
    for s, length in enumerate(seq_lens.tolist()):
        rows = slice(starts[s], starts[s + 1])
        if length and rows.start < rows.stop:
            k, v = (gather(cache, block_table[s], length).float() for cache in (k_cache, v_cache))
            out[rows], lse[rows] = dense(q[rows], k * k_scale, v * v_scale, **features)
    return out.to(q.dtype), lse


def write(key, value, k_cache, v_cache, slots, k_scale=1.0, v_scale=1.0):
    """A write into NHD caches, in place."""
    real, page_size = slots >= 0, k_cache.shape[1]
    for x, cache, scale in ((key, k_cache, k_scale), (value, v_cache, v_scale)):
        x = x[real]
        if cache.dtype == torch.int8:
            x = (x.float() / scale).round().clamp(-128, 127)
        elif cache.itemsize == 1:
            x = (x.float() / scale).clamp(
                -torch.finfo(cache.dtype).max, torch.finfo(cache.dtype).max
            )
        raw = INTEGERS[cache.itemsize]
        cache.view(raw)[slots[real] // page_size, slots[real] % page_size] = x.to(cache.dtype).view(
            raw
        )


def norm(x, weight, eps):
    wide = x.float()
    return (wide * (wide.square().mean(-1, keepdim=True) + eps).rsqrt() * weight.float()).to(
        x.dtype
    )
