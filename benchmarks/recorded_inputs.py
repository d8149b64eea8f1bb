"""What `oracle check --inputs --effort quick` makes of the zoo's attention kernels.

    oracle capture --model HuggingFaceTB/SmolLM2-135M-Instruct --out captures
    python benchmarks/recorded_inputs.py captures

Each kernel gets the check's cases in this process, up to its first failure.
"""

import argparse
import hashlib
import sys
import time

import torch

from oracle.core import registry
from oracle.core.caller import Caller
from oracle.core.formats import bits
from oracle.core.violation import Violation
from oracle.declare import declaration
from oracle.engine.worker.runner import Runner
from oracle.ops.attention.batch import Batch
from oracle.ops.attention.expected import Expected
from oracle.ops.attention.op import PagedAttention
from oracle.runtimes.frameworks import FRAMEWORKS
from oracle.tools.audit.grids import has_grid
from oracle.tools.zoo import ENTRIES, Entry
from oracle.traffic import run, worker

OPS = ("paged_attention", "write_attention", "partitioned_decode")
RECORDED_KEYS = 280
# Faults that are known to need what SmolLM2 lacks. Those that need more keys are left out too.
LEFT_OUT = {
    "a window": """window_times_zero mask_by_adding window_ignored window_one_long window_one_short
        window_of_last_query window_in_whole_pages capped_prefill_reads_freed_page
        windowed_prefill_offset_int32 v_scale_lost_with_window_and_alibi sink_capped_under_window
        window_on_page_edge_loses_key last_page_of_pool_clamped window_compiled_in""",
    "a cap": "softcap_ignored cap_before_scale cap_by_exp",
    "sinks": "sinks_ignored lse_without_sink e5m2_tail_read_with_sinks",
    "ALiBi": "alibi_ignored alibi_scaled group_7_takes_wrong_slope",
    "other heads": """head_in_32_lanes scale_of_padded_head group_of_16_at_most odd_head_crashes
        odd_page_and_odd_head""",
}


def chosen() -> list[Entry]:
    left_out = " ".join(LEFT_OUT.values()).split()
    entries = [x for x in ENTRIES.values() if x.plain.op in OPS and x.name not in left_out]
    entries = [each for each in entries if not each.needs_gpu]
    # Those without a grid have a mask, a narrow V or a cache that the model does not have.
    entries = [each for each in entries if has_grid(declaration(each.declared()))]
    entries = [each for each in entries if (each.tokens or 0) <= RECORDED_KEYS]
    return sorted(entries, key=lambda each: not each.kind)


def share_references(op: PagedAttention, known: dict[object, Expected]) -> None:
    """All kernels begin with the same recorded prefills, whose reference is most of the cost."""
    expect = op.expect

    def remembered(batch: Batch, *, scales_q: bool = True) -> Expected:
        case, tokens = batch.case, batch.sequences[0]
        if case.lengths != [(len(tokens.k), len(tokens.k))] or len(tokens.k) < RECORDED_KEYS - 2:
            return expect(batch, scales_q=scales_q)
        values = hashlib.sha256(b"".join(bits(x).numpy().tobytes() for x in tokens[:3])).digest()
        facts = case.dtype, case.stored, case.rows, case.softmax_scale, case.causal, case.ordinary
        key = values, facts, case.q_scale, case.k_scale, case.v_scale, op.weight_bias, scales_q
        if key not in known:
            known[key] = expect(batch, scales_q=scales_q)
        return known[key]

    vars(op)["expect"] = remembered


def fails(entry: Entry, folder: str, seed: int, known: dict[object, Expected]) -> bool:
    kernel, started = declaration(entry.declared()), time.process_time()
    assert kernel
    files = run.focus(inputs=folder).planner.keywords
    plan = worker.plan_for(registry.bind(kernel), "quick", seed, False, **files)
    share_references(plan.op, known)
    runner, share = Runner(FRAMEWORKS["torch"]("cpu"), lambda case: None), 0.0
    for index in range(plan.total):
        case, bench = plan.case(index), Caller(plan.op, runner)
        try:
            if not plan.op.refusal(case):
                plan.laws[plan.law(index)].check(bench, case)
        except MemoryError:  # it copies a huge pool
            continue
        except Violation as violation:
            print(f"{entry.name}: fails case {index}: {violation.facts}")
            return True
        share = max(share, bench.score.share)
    seconds = time.process_time() - started
    print(f"{entry.name}: passes {plan.total} cases in {seconds:.0f} s, worst error {share:.0%}")
    return False


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder")
    parser.add_argument("names", nargs="*", help="only these kernels")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    entries = [ENTRIES[name] for name in arguments.names] or chosen()
    known: dict[object, Expected] = {}
    with torch.no_grad():
        failed = [each for each in entries if fails(each, arguments.folder, arguments.seed, known)]
    faults, caught = (sum(bool(each.kind) for each in some) for some in (entries, failed))
    accused = len(failed) - caught
    print(f"Caught {caught} of {faults} faults. Accused {accused} of {len(entries) - faults}.")
    sys.exit(accused > 0)


if __name__ == "__main__":
    main()
