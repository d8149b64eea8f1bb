"""The adapter, on a stand-in that keeps FlashInfer's documented conventions. The real one
needs a GPU."""

import importlib
import math
import sys
from itertools import pairwise

import pytest
import torch

from oracle import reference
from oracle.core import registry
from oracle.declare import Unsupported, declaration
from tests import support


class MissingJITCacheError(RuntimeError):
    pass


class Prefill:
    def __init__(self, workspace, **options):
        assert not workspace.any()

    def plan(self, query_start, indptr, indices, last_page_len, *sizes, **options):
        rows = indices.split(indptr.diff().tolist())
        self.table = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True)
        self.lens = (indptr.diff() - 1).clamp(min=0) * sizes[3] + last_page_len
        self.query_start, self.options = query_start, options

    def run(self, q, cache, *, out, lse, return_lse, k_scale, v_scale):
        options = self.options
        if options["logits_soft_cap"]:
            raise MissingJITCacheError
        out[:], natural = support.paged(
            *(q, *cache, self.table, self.lens, self.query_start),
            k_scale=k_scale,
            v_scale=v_scale,
            scale=options["sm_scale"],
            window=options["window_left"] + 1,
            causal=options.get("causal", True),
        )
        lse[:] = natural / math.log(2)
        return out, lse


class Decode(Prefill):
    def plan(self, *table, **options):
        super().plan(None, *table, **options)

    def run(self, q, cache, *, sinks, **given):
        assert sinks is None
        return super().run(q, cache, **given)


def append(key, value, batch_indices, positions, cache, indices, indptr, last_page_len):
    page_size = cache[0].shape[1]
    pages = indices[indptr[batch_indices] + positions // page_size].long()
    support.write(key, value, *cache, pages * page_size + positions % page_size)


def chunked(
    q, k, v, decay, beta, scale, first, _, starts, l2norm, out, last=None,
    state_indices=None, output_state_indices=None,
):  # fmt: skip
    """Without indices, states come and go by sequence. -1 reads zeros, and writes nothing."""
    assert decay.dtype == beta.dtype == torch.float32
    in_order = torch.arange(len(starts) - 1)
    reads, writes = (in_order if x is None else x for x in (state_indices, output_state_indices))
    last = torch.full_like(first, math.nan) if last is None else last
    for (start, stop), read, write in zip(pairwise(starts), reads, writes, strict=True):
        state = first[read] if read >= 0 else torch.zeros_like(first[0])
        rows = [x[start:stop] for x in (q, k, v, beta, decay.log().clamp(min=-400))]
        out[start:stop], state = reference.delta_rule(*rows, state, scale=scale, l2norm=l2norm)
        if write >= 0 and stop > start:
            last[write] = state
    return out, last


def scan(q, k, v, a_log, a, dt_bias, b, pool, reads, writes, l2norm):
    """The state after each token has a slot. A sequence that reads -1 is skipped."""
    out = torch.zeros_like(v)
    for seq in (reads >= 0).nonzero()[:, 0]:
        state = pool[reads[seq]]
        rows = q[seq], k[seq], v[seq], *reference.delta_gates(a_log, dt_bias, a[seq], b[seq])
        for t, slot in enumerate(writes[seq]):
            token = (x[t, None] for x in rows)
            out[seq, t, None], state = reference.delta_rule(*token, state, l2norm=l2norm)
            pool[slot] = state
    return out, pool


def verify(q, k, v, pool, reads, *gates, ssm_state_indices, disable_state_update, use_qk_l2norm):
    assert q.shape[1] > 1 and not disable_state_update
    return scan(q, k, v, *gates, pool, reads, ssm_state_indices, use_qk_l2norm)


def step(q, k, v, _, *gates, use_qk_l2norm, initial_state, **slots):
    reads, writes = slots["initial_state_indices"], slots["output_state_indices"]
    writes = reads if writes is None else writes
    return scan(q, k, v, *gates, initial_state, reads, writes[:, None], use_qk_l2norm)


def sampled(scores, offsets, lengths, k, *, tie_break, row_starts):
    """It takes only what FlashInfer sends to its sampled kernel."""
    assert k == 512 and len(scores) >= 16 and scores.stride(0) % 4 == 0 and not tie_break
    return reference.top_k(scores, lengths, k, row_starts=row_starts).int()


API = {
    "top_k_ragged_transform": sampled,
    "chunk_gated_delta_rule": chunked,
    "gated_delta_rule_decode_pretranspose": step,
    "gated_delta_rule_mtp": verify,
    "BatchPrefillWithPagedKVCacheWrapper": Prefill,
    "BatchDecodeWithPagedKVCacheWrapper": Decode,
    "append_paged_kv_cache": append,
    "get_batch_prefill_uri": lambda backend, *config: f"{backend} capped={config[8]}",
    "get_aot_artifacts": lambda name: name == "fa2 capped=False_kv_stride_equal",
}


@pytest.fixture
def target(tmp_path, monkeypatch):
    (tmp_path / "flashinfer").mkdir()
    (tmp_path / "flashinfer" / "__init__.py").touch()
    (tmp_path / "cutlass.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("FLASHINFER_NO_DOWNLOAD", "1")
    monkeypatch.setenv("FLASHINFER_DISABLE_JIT", "1")
    module = importlib.import_module("oracle.targets.flashinfer")
    for each in (module.attention, module.cache, module.delta, module.selection):
        each.api = lambda name, home: API[name]
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: (9, 0))
    module.attention.WORKSPACE = 64
    yield module
    for name in [each for each in sys.modules if each.startswith(module.__name__)]:
        del sys.modules[name]


DELTA = [
    "delta_prefill", "split_delta_prefill", "delta_decode", "bfloat16_delta_decode", "delta_drafts"
]  # fmt: skip


@pytest.mark.parametrize("name", ["decode", "prefill", "append", "sampled_top_k", *DELTA])
def test_the_adapter_keeps_the_conventions(target, name):
    plan = support.plan_of(getattr(target, name))
    runner = support.Runner(support.FRAMEWORKS["torch"]("cpu"), lambda case: None)
    cases = [case for case in map(plan.case, range(40)) if not plan.op.refusal(case)]
    assert len(cases) > 15
    for case in cases:
        assert support.Caller(plan.op, runner).call(plan.op.build(case))


def test_without_its_compiler_only_what_is_built_is_taken(target, monkeypatch):
    op = registry.bind(declaration(target.decode))
    case = support.plan_of(target.decode).case(0)
    assert op.refusal(case.but(softcap=30.0)) and not op.refusal(case.but(softcap=None))
    monkeypatch.delenv("FLASHINFER_DISABLE_JIT")
    assert not op.refusal(case.but(softcap=30.0))
    runner = support.Runner(support.FRAMEWORKS["torch"]("cpu"), lambda case: None)
    with pytest.raises(Unsupported, match="not built"):
        support.Caller(op, runner).call(op.build(case.but(softcap=30.0)))


def test_without_the_cute_dsl_the_delta_rule_is_refused(target, tmp_path):
    (tmp_path / "cutlass.py").unlink()
    plan = support.plan_of(target.delta_decode)
    runner = support.Runner(support.FRAMEWORKS["torch"]("cpu"), lambda case: None)
    with pytest.raises(Unsupported, match="nvidia-cutlass-dsl"):
        support.Caller(plan.op, runner).call(plan.op.build(plan.case(0)))
