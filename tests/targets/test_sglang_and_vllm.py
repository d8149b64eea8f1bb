"""The adapters of two engines, and the hazards and accounts that those engines need."""

import functools
import itertools
import json
import os
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch

import oracle
from oracle import reference, strategies
from oracle.core.caller import Caller
from oracle.core.violation import Violation
from oracle.declare import declaration
from oracle.engine.worker.runner import Runner
from oracle.runtimes.bounds import OutOfBounds
from oracle.runtimes.forms import token_rows, token_slots
from oracle.runtimes.frameworks import Torch
from tests.support import first_violation, paged, plan_of, write

INTERPRETED = """
import importlib, json, sys
from oracle.runtimes import compiled, interpreters, releases

interpreters.prepare(True, lambda: None)
compiled.depth.set("front end")
from oracle.core.caller import Caller
from oracle.declare import Unsupported, declaration
from oracle.engine.worker.runner import Runner
from oracle.runtimes.frameworks import Torch
from tests.support import plan_of
"""
FIRST_CASES = """
outcomes = {}
for engine in ("vllm", "sglang", "lmdeploy"):
    releases.request(engine, releases.TESTED[engine][-1])
    for name, kernel in vars(importlib.import_module(f"oracle.targets.{engine}")).items():
        for index in range(16) if declaration(kernel) else ():
            plan = plan_of(kernel)
            try:
                if not plan.op.refusal(case := plan.case(index)):
                    Caller(plan.op, Runner(Torch("cpu"), print)).call(plan.op.build(case))
                    outcomes[f"{engine}:{name}"] = "right"
                    break
            except (AssertionError, Unsupported) as error:
                outcomes[f"{engine}:{name}"] = str(error)
print(json.dumps(outcomes))
"""
TWO_SCANS = """
from oracle.runtimes import autotune

releases.request("vllm", releases.TESTED["vllm"][-1])
from oracle.targets.vllm import ssm_prefill

plan = plan_of(ssm_prefill)
op, ran = plan.op, []
case = next(x for x in map(plan.case, range(16)) if not op.refusal(x))
for turn in range(2):
    with autotune.choosing([], turn) as tuning:
        Caller(op, Runner(Torch("cpu"), print)).call(op.build(case))
    ran.append([name for name, state in tuning.states.items() if state == "run"])
print(json.dumps(ran))
"""


def interpreted(program):
    printed = subprocess.check_output(
        [sys.executable, "-c", INTERPRETED + program],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"CUDA_VISIBLE_DEVICES": ""},
    )
    return json.loads(printed.splitlines()[-1])


def test_every_kernel_of_the_current_releases_gets_a_case_right(release):
    pytest.importorskip("triton")
    release("vllm")
    release("sglang")
    release("lmdeploy")
    outcomes = interpreted(FIRST_CASES)
    assert len(outcomes) >= 30
    wrong = {name for name, each in outcomes.items() if each != "right" and "3.7" not in each}
    assert wrong <= {"sglang:calibrated_decode", "lmdeploy:block_decode", "lmdeploy:top_k"}, (
        outcomes
    )


def test_vllms_scan_runs_other_configurations_in_a_later_case(release):
    pytest.importorskip("triton")
    release("vllm")
    first, second = interpreted(TWO_SCANS)
    assert len(first) == len(second) == 5
    assert set(first).isdisjoint(second)


def test_token_slots_follow_the_table_from_each_start():
    table, starts, stops = torch.tensor([[5, 2], [9, 9], [0, 7]]), [3, 2, 0], [6, 2, 1]
    offsets, slots = token_slots(table, 4, torch.tensor(stops), torch.tensor(starts))
    assert (offsets.tolist(), slots.tolist()) == ([0, 3, 3, 4], [23, 8, 9, 0])


def test_packed_heads_waives_gaps_between_heads_and_no_other_stride():
    strides = set()

    def by_rows(key, value, k_cache, v_cache, slots):
        strides.add(token_rows(key).is_contiguous())
        write(key, value, k_cache, v_cache, slots)

    declare = functools.partial(oracle.kernel, "cache_write", heads=[(2, 2)], head_sizes=[32])
    assert first_violation(declare(assumes=["packed_heads"])(by_rows), 40) is None
    assert strides == {True, False}
    assert "view" in first_violation(declare()(by_rows), 40).facts


@pytest.mark.parametrize(("assumes", "width"), [([], 2), (["padded_table"], 8)])
def test_a_padded_table_covers_a_multiple_of_128_tokens(assumes, width):
    kernel = oracle.kernel("paged_attention", assumes=assumes)(lambda q, block_table: q)
    sizes = {"heads": (1, 1), "head_size": 32, "page_size": 48, "dtype": "float16"}
    case = plan_of(kernel).op.case_type(**sizes, query_lens=(1,), seq_lens=(49,))
    assert strategies.arguments(kernel, case)["block_table"].shape == (1, width)


def test_a_partial_of_a_declared_partial_keeps_its_arguments_bound():
    plain = functools.partial(lambda q, q_scale, scratch: q, q_scale=1.0)
    oracle.kernel("paged_attention")(plain)  # from now on Python does not flatten partials of it
    nested = oracle.kernel("paged_attention")(functools.partial(plain, scratch=None))
    assert declaration(nested).wants == ("q",)


def account(kernel, **fields):
    op = plan_of(kernel).op
    bench = Caller(op, Runner(Torch("cpu"), lambda case: None))
    with pytest.raises(Violation) as caught:
        bench.call(op.build(op.case_type(dtype="float16", heads=(1, 1), head_size=32, **fields)))
    return op.explain(caught.value, bench)


def test_a_sink_that_has_no_part_in_the_maximum_overflows():
    @oracle.kernel("paged_attention")
    def attend(q, k_cache, v_cache, block_table, seq_lens, sinks):
        out, lse = paged(q, k_cache, v_cache, block_table, seq_lens)
        total = 1 + (sinks - lse).exp()
        return (out / total[..., None]).to(q.dtype), lse + total.log()

    found = account(attend, page_size=16, query_lens=(1,), seq_lens=(1,), sinks=(100.0,))
    assert found[:2] == ("overflow", "The exponential of the sink overflows.")


def test_an_ignored_window_is_named_without_a_prefix_and_on_a_busy_machine(monkeypatch):
    @oracle.kernel("paged_attention", assumes=["no_prefix"])
    def attend(q, k_cache, v_cache, block_table, seq_lens, query_start, window):
        return paged(q, k_cache, v_cache, block_table, seq_lens, query_start)[0]

    monkeypatch.setattr(time, "monotonic", itertools.count(step=100).__next__)
    found = account(attend, page_size=16, query_lens=(2,), seq_lens=(2,), window=1)
    assert found.cause == "ignored-window"


def test_a_load_that_runs_past_its_row_of_the_table_is_named():
    @oracle.kernel("rope")
    def rope(q, k, positions, cos_sin):
        if positions.max() == len(cos_sin) - 1:
            raise OutOfBounds("load", "cos_sin", cos_sin.numel(), "kernel.py:1", "")
        return [reference.rope(x, positions, cos_sin).to(x.dtype) for x in (q, k)]

    assert account(rope, tokens=1).cause == "out-of-bounds-load-cos-sin"
