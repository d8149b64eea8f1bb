"""What the plan reaches on every seed. These tests draw cases, and mostly run none."""

import functools
import itertools

import pytest
import torch

import oracle
from oracle.core import registry
from oracle.core.caller import Caller
from oracle.core.layout_laws import another_dtype, another_layout
from oracle.core.results import OTHER_DTYPE, OTHER_LAYOUT
from oracle.core.sizes import HEADS
from oracle.core.violation import Violation
from oracle.declare import declaration
from oracle.engine.worker import reading
from oracle.engine.worker.plan import Plan
from oracle.engine.worker.runner import Runner
from oracle.runtimes.frameworks import FRAMEWORKS
from oracle.tools.zoo import ENTRIES

CELLS = set(itertools.product(("bfloat16", "float16"), {q // kv for q, kv in HEADS}))
TILE = 48
CUDA = "__global__ void f(int n) { if (n > 7000) return; /* x = 99 */ float y = 12.5f; }"


def plan_of(kernel, pace="cpu", seed=0):
    kernel = ENTRIES[kernel].declared() if isinstance(kernel, str) else kernel
    op = registry.bind(declaration(kernel), "cuda" if pace == "accelerator" else "cpu")
    return Plan(op, "standard", seed, interpreted=pace == "interpreted")


def widest_gap(counts, most):
    edges = sorted({0, most + 1, *(count for count in counts if count <= most)})
    return max(b - a for a, b in itertools.pairwise(edges))


@pytest.mark.parametrize("seed", [0, 1])
@pytest.mark.parametrize("pace", ["cpu", "interpreted", "accelerator"])
def test_each_dtype_and_group_meets_every_band_of_lengths(pace, seed):
    plan = plan_of("attention_split_512", pace, seed)
    keys, queries, configs = {x: set() for x in CELLS}, {x: set() for x in CELLS}, set()
    for case in map(plan.case, range(1100 if pace == "accelerator" else 450)):
        cell = case.dtype, case.q_heads // case.kv_heads
        keys[cell].update(case.seq_lens)
        queries[cell].update(case.query_lens)
        configs.add(str(plan.op.config(case)))
    for cell in (cell for cell in CELLS if cell[1] <= 16 or pace != "interpreted"):
        assert widest_gap(keys[cell], 64) <= 4, cell
        assert widest_gap(queries[cell], 60) <= (16 if pace == "interpreted" else 4)
    assert pace != "accelerator" or len(configs) <= 32


def test_a_long_constant_is_not_packed_beyond_what_an_interpreter_can_afford():
    plan = plan_of("attention_split_512", "interpreted")
    plan.marks = [448]
    packed = [plan.case(index) for index, wish in plan._wishes.items() if wish.beside]
    assert max(case.max_query_len * case.q_heads for case in packed) <= 71 * 64
    assert any(449 in case.seq_lens and case.num_seqs > 8 for case in packed)


def test_compiled_configurations_are_those_that_the_kernel_supports():
    @oracle.kernel("paged_attention", supports=lambda page_size: page_size % 16 == 0)
    def kernel(q, k_cache, v_cache, block_table, seq_lens):
        raise NotImplementedError

    plan = plan_of(kernel, "accelerator")
    cases = [plan.case(block * plan.block + 1) for block in range(64)]
    taken = [case for case in cases if not plan.op.refusal(case)]
    assert {(case.dtype, case.q_heads // case.kv_heads) for case in taken} == CELLS


@pytest.mark.parametrize(
    ("name", "count", "wanted"),
    [
        ("neither_path_takes_6000_keys", lambda case: case.max_seq_len, 6000),
        ("token_past_grid_of_1500", lambda case: sum(case.query_lens), 1500),
        ("neither_path_takes_rows_of_5000", lambda case: case.sizes["width"], 5000),
    ],
)
def test_a_constant_gets_cases_below_at_and_above_it(name, count, wanted):
    plan = plan_of(name, seed=3)
    indices = [index for index, wish in plan._wishes.items() if wish.cell is None]
    assert {wanted - 1, wanted, wanted + 1} <= {count(plan.case(x)) for x in indices if x < 600}


def test_constants_are_read_through_globals_closures_classes_and_cuda_source(tmp_path):
    (file := tmp_path / "kernel.cu").write_text('#include "sizes.cuh"\nint n = 1234;')
    (tmp_path / "sizes.cuh").write_text("#define ROWS 88")

    class Launcher:
        limit = 6000

        def __call__(self, n, split=320):
            return n % TILE, CUDA, file, torch.nn.functional.pad

    wrapped = torch.no_grad()(functools.partial(Launcher(), split=640))
    constants = set(reading.read(lambda n: wrapped(n) if n in {72, 96} else None).constants)
    assert constants == {48, 72, 88, 96, 320, 640, 1234, 6000, 7000}


@pytest.mark.parametrize(
    ("name", "law", "check"),
    [
        ("q_strides_planned_once", OTHER_LAYOUT, another_layout),
        ("plan_keyed_by_strides_of_q_and_k", OTHER_LAYOUT, another_layout),
        ("merge_strides_planned_once", OTHER_LAYOUT, another_layout),
        ("plan_keyed_by_width_of_dtype", OTHER_DTYPE, another_dtype),
    ],
)
def test_a_plan_that_is_kept_by_shape_is_caught_by_its_law(name, law, check):
    plan, runner = plan_of(name), Runner(FRAMEWORKS["torch"]("cpu"), lambda case: None)
    cases = (plan.case(index) for index in range(600) if plan.law(index) == law)
    with pytest.raises(Violation):
        list(map(functools.partial(check, Caller(plan.op, runner)), cases))


def test_an_op_without_views_or_dtypes_is_not_said_to_keep_their_laws():
    assert not {OTHER_LAYOUT, OTHER_DTYPE} & plan_of("page_size").weights.keys()
