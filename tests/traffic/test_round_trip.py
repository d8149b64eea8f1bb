"""Whatever form a call has, its capture asks the same of a kernel as the call did."""

import itertools

import pytest
import torch

import oracle
from oracle.core.caller import Launch
from oracle.core.case import digest
from oracle.core.formats import bits
from oracle.core.paged.pool import cache_names
from oracle.core.recorded.op import RECORDERS
from oracle.core.recorded.tensors import encode
from oracle.reference import LAYOUTS
from oracle.tools import zoo
from oracle.traffic.files import sha256
from tests.support import plan_of
from tests.traffic.helping import bench_of, idle, reopened

SMALL = {"head_sizes": [32], "heads": [(2, 2), (6, 2)], "page_sizes": [1, 8, 24]}
EIGHT = {"cache_dtypes": ["auto", "float8_e4m3fn", "int8"]}
PAGED = "q k_cache v_cache"
ATTENTION = {
    "features": f"{PAGED} block_table seq_lens query_start scale window softcap alibi_slopes sinks",
    "decode": f"{PAGED} block_table seq_lens kv_head_mapping max_seq_len num_seqs k_scale v_scale",
    "csr": f"{PAGED} kv_indptr kv_indices last_page_len query_start causal num_seqs_tensor",
    "openvino": f"{PAGED} past_lens subsequence_begins block_indices block_indices_begins",
    "quantised q": f"{PAGED} block_table seq_lens q_scale_tensor k_scale_tensor out lse",
    "unpaged": "q k v key_start query_start window num_seqs num_decodes v_scale_tensor",
}
WRITE = {
    "slots": "slots k_scale v_scale_tensor",
    "positions": "batch_indices positions block_table",
    "csr": "batch_indices positions kv_indptr kv_indices last_page_len",
    "lengths": "query_start seq_lens block_table",
    "openvino": "past_lens subsequence_begins block_indices block_indices_begins",
    "slices": "slices",
    "counted slices": "slices num_slices_tensor",
}
HONEST = [
    name
    for name, entry in zoo.ENTRIES.items()
    if not entry.kind and entry.plain.op in RECORDERS.keys() - {"paged_attention", "cache_write"}
    if entry.plain.options.get("device") != "cuda"
    if not name.startswith("sparse_mla")  # which sums in the order of a list, and that is not kept
]


def round_trips(kernel, folder, count):
    """Record drawn calls of the kernel. Gives each one's inputs, and the capture's op and case."""
    plan, capture = plan_of(kernel), oracle.capture(folder)
    cases = (plan.case(index) for index in itertools.count(12))
    small = (x for x in cases if not x.huge and getattr(x, "rows", 1) in range(1, 80))
    for case in itertools.islice(small, count):
        if getattr(case, "tokens", 1) and any(getattr(case, "query_lens", [1])):
            capture(kernel)(**oracle.strategies.arguments(kernel, case))
            assert not capture.skipped
            op, again = reopened(capture.paths[-1], kernel)
            assert op.refusal(again) is None
            yield plan.op.build(case), op, again


def same_attention(op, batch, again):
    one, other = op.expect(batch), op.expect(again)
    # `topk_slots` do not tell the keys' positions, so float64 sums them in another order.
    reordered = 1e-12 * op.kernel.names("topk_slots")
    atol = reordered * batch.case.v_gain
    torch.testing.assert_close(other.out[other.judged], one.out[one.judged], rtol=0, atol=atol)
    torch.testing.assert_close(
        other.lse[other.judged], one.lse[one.judged], rtol=reordered, atol=reordered
    )


def same_write(write, again):
    for name in ("key", "value"):
        one, other = (bits(getattr(x, name))[x.slots >= 0] for x in (write, again))
        assert torch.equal(one, other)
    assert torch.equal(write.slots < 0, again.slots < 0) or not again.case.padding
    rows = [x.slots[x.slots >= 0] % x.case.page_size for x in (write, again)]
    assert torch.equal(*rows)


@pytest.mark.parametrize("form", ATTENTION)
def test_every_form_of_attention_is_read(form, tmp_path):
    kernel = idle("paged_attention", ATTENTION[form], **SMALL, **EIGHT)
    for batch, op, case in round_trips(kernel, tmp_path, 8):
        same_attention(op, batch, op.build(case))


@pytest.mark.parametrize("form", WRITE)
def test_every_form_of_a_write_is_read(form, tmp_path):
    kernel = idle("cache_write", f"key value k_cache v_cache {WRITE[form]}", **SMALL, **EIGHT)
    for write, op, case in round_trips(kernel, tmp_path, 6):
        same_write(write, op.build(case))
        assert (case.k_scale, case.stored) == (write.case.k_scale, write.case.stored)


@pytest.mark.parametrize(
    ("layout", "framework"), list(zip(LAYOUTS, itertools.cycle(["torch", "numpy"])))
)
def test_every_layout_is_read(layout, framework, tmp_path):
    caches = " ".join(cache_names(LAYOUTS[layout]))
    options = {"layout": layout, "framework": framework, **SMALL, **EIGHT}
    attend = idle("paged_attention", f"q {caches} block_table seq_lens page_size window", **options)
    for batch, op, case in round_trips(attend, tmp_path, 3):
        same_attention(op, batch, op.build(case))
    write = idle("cache_write", f"key value {caches} slots page_size", **options)
    for inputs, op, case in round_trips(write, tmp_path, 2):
        same_write(inputs, op.build(case))


def test_jax_arrays_are_read(tmp_path):
    pytest.importorskip("jax")
    wants = "q kv_cache block_table seq_lens query_start num_seqs_tensor sinks"
    kernel = idle("paged_attention", wants, framework="jax", layout="tpu", **SMALL)
    for batch, op, case in round_trips(kernel, tmp_path, 2):
        same_attention(op, batch, op.build(case))


@pytest.mark.parametrize("name", HONEST)
def test_a_kernel_gives_its_capture_the_results_that_it_gave_the_call(name, tmp_path):
    for inputs, op, case in round_trips(getattr(zoo, name), tmp_path, 4):
        again = op.build(case)
        one, other = (op.defined(x, Launch(bench_of(op), x).run()) for x in (inputs, again))
        assert all(torch.equal(other[result], one[result]) for result in one)


@pytest.mark.parametrize(
    "name",
    [
        *("attention_lse", "write", "norm_gemma", "rope", "merge", "mla"),
        *("norm_mrope_every_rounding", "gated_norm_with_residual"),
    ],
)
def test_every_smaller_case_passes_and_stands_alone(name, tmp_path):
    *_, (_, op, case) = round_trips(getattr(zoo, name), tmp_path, 2)
    moves = dict(op.smaller(case)) | {each.name: each.without for each in op.conditions(case)}
    assert len(moves) > 1
    for number, smaller in enumerate(moves.values()):
        bench_of(op).call(op.build(smaller))
        alone, tensors = op.alone(smaller)
        (file := tmp_path / f"{number}.safetensors").write_bytes(data := encode(tensors))
        saved = op.parse(alone.whole() | {"tensors": str(file), "sha256": sha256(data)})
        assert digest(op.build(saved)) == digest(op.build(smaller))
