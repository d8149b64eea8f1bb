"""Captures of ops that are known by their signature alone."""

import json
from pathlib import Path
from random import Random

import pytest
import safetensors.torch
import torch
from jaxtyping import Bool, Float, Float32, Int16, UInt8
from torch import Tensor

import oracle
from oracle.core.case import digest
from oracle.core.recorded.tensors import decode, encode
from oracle.core.violation import Violation
from oracle.spec.adopting import inputs_of
from oracle.tools import zoo
from oracle.traffic import worker
from oracle.traffic.files import read_captures, sha256
from tests.spec import pieces, user_ops
from tests.support import plan_of
from tests.traffic.helping import bench_of, idle, normal, reopened
from tests.traffic.test_inputs import judged
from tests.traffic.test_inputs import plan_of as plan_on

FORMAT_1 = Path(__file__).with_name("format_1_rows")  # never write these files again


@oracle.op(order=oracle.below("rows", distinct=True))
def dequantise(
    codes: UInt8[Tensor, "rows groups*size"],
    scales: Float[Tensor, "rows groups"],
    gain: Float32[Tensor, ""],
    negate: Bool[Tensor, " rows"],
    order: Int16[Tensor, " rows"],
    size: int,
) -> Float[Tensor, "rows groups*size"]:
    real = codes * scales.repeat_interleave(size, 1) * gain
    return torch.where(negate[:, None], -real, real)[order.long()]


@oracle.kernel(dequantise, device="cpu")
def honest_dequantise(codes, scales, gain, negate, order, size):
    return dequantise(codes, scales.float(), gain, negate, order, size).to(scales.dtype)


KERNELS = vars(user_ops) | vars(pieces) | {"honest_dequantise": honest_dequantise}
HONEST = [
    *("honest_swiglu", "honest_layer_norm", "honest_softmax_by_the_lse", "honest_dequantise"),
    *("honest_scatter_add_backwards", "honest_route_with_other_ties", "honest_average"),
    *("honest_largest_in_any_order", "honest_entropy", "honest_quantise_by_the_reciprocal"),
]


def recorded_call(kernel, folder):
    """A drawn call with a few entries on each axis: its inputs, and the capture's op and case."""
    plan = plan_of(kernel)
    cases = (plan.case(index).but(views={}, exponents=(0, 0)) for index in range(20, 400))
    case = next(x for x in cases if min(x.sizes.values()) > 1 and not x.first_slot)
    with oracle.capture(folder) as capture:
        kernel(**oracle.strategies.arguments(kernel, case))
    assert not capture.skipped
    return plan.op.build(case), *reopened(capture.paths[0], kernel)


@pytest.mark.parametrize("name", HONEST)
def test_a_capture_has_the_calls_results_and_every_slice_is_valid_and_stands_alone(name, tmp_path):
    inputs, op, case = recorded_call(KERNELS[name], tmp_path)
    assert not op.refusal(case)
    one, other = (bench_of(op).call(x) for x in (inputs, op.build(case)))
    torch.testing.assert_close(one, other, rtol=0, atol=0, equal_nan=True)
    rng, moves = Random(0), 0
    while smaller := [x for _, x in op.smaller(case) if worker.takes(op, x)]:
        case, moves = rng.choice(smaller), moves + 1
        sliced = op.build(case)
        inputs_of(op, sliced.tensors | op.scalars(case))  # shapes, dtypes and indices
        bench_of(op).call(sliced)
        alone, tensors = op.alone(case)
        (file := tmp_path / f"{moves}.safetensors").write_bytes(data := encode(tensors))
        saved = op.parse(alone.whole() | {"tensors": str(file), "sha256": sha256(data)})
        assert digest(op.build(saved)) == digest(sliced)
    assert moves > 1
    assert sum(bench.score.informative for bench in judged(plan_on(KERNELS[name], tmp_path), 6))


def cut(kernel, folder, arguments, *cuts):
    with oracle.capture(folder) as capture:
        kernel(**arguments)
    op, case = reopened(capture.paths[0], kernel)
    for axis, size, first in cuts:
        case = case.cut(axis, [size], [first])
    return op.build(case).tensors


def test_a_slice_of_two_halves_keeps_its_pairs(tmp_path):
    x = normal(3, 16)
    sliced = cut(user_ops.honest_swiglu_in_the_dtype, tmp_path, {"x": x}, ("width", 2, 5))
    assert torch.equal(sliced["x"], x[:, [5, 6, 13, 14]])


def test_a_slice_of_an_indexed_axis_keeps_the_rows_that_are_named(tmp_path):
    call = {"base": normal(50, 4), "x": normal(3, 4), "index": torch.tensor([41, 7, 41])}
    sliced = cut(user_ops.honest_scatter_add_backwards, tmp_path, call, ("slots", 2, 0))
    assert torch.equal(sliced["base"][sliced["index"]], call["base"][call["index"]])


def test_a_slice_is_prepared_again_unless_it_is_of_the_batch(tmp_path):
    p = normal(4, 9, dtype=torch.float32).softmax(-1)
    assert torch.equal(cut(pieces.honest_entropy, tmp_path, {"p": p}, ("rows", 2, 1))["p"], p[1:3])
    narrow = cut(pieces.honest_entropy, tmp_path, {"p": p}, ("classes", 3, 0))["p"]
    torch.testing.assert_close(narrow.sum(-1), torch.ones(4))


def test_of_a_pool_only_the_slots_in_use_are_kept(tmp_path):
    state = normal(1, 64, dtype=torch.float32).expand(2**26, 64)
    slot = torch.tensor([2**25 + 9, 4], dtype=torch.int32)
    kernel = idle(pieces.moving_average, "x state slot decay")
    with oracle.capture(tmp_path, max_bytes=10_000) as capture:
        kernel(normal(2, 64), state, slot, 0.5)
    kept = safetensors.torch.load_file(capture.paths[0].with_suffix(".safetensors"))
    assert kept["state"].any(1).nonzero()[:, 0].tolist() == kept["slot"].flip(0).tolist()
    op, case = reopened(capture.paths[0], pieces.honest_average)
    bench_of(op).call(op.build(case))
    op, case = reopened(capture.paths[0], pieces.average_wraps_its_offsets)
    with pytest.raises(Violation):
        bench_of(op).call(op.build(case))


def test_a_kernel_is_not_accused_on_a_call_that_it_does_not_take(tmp_path):
    with oracle.capture(tmp_path) as capture:
        pieces.honest_entropy(torch.eye(3))
        user_ops.honest_layer_norm(normal(2, 8), normal(8).float(), normal(8), 1e-6)
        user_ops.honest_swiglu_in_the_dtype(torch.full((2, 8), 1e30))
    kernels = [
        pieces.honest_entropy_that_waives_0,
        idle(user_ops.layer_norm, "x weight bias", eps=1e-5),
        user_ops.honest_swiglu_in_the_dtype,
    ]
    reasons = ["may have a class of probability 0", "has eps 1e-06", "overflows float32"]
    for path, kernel, words in zip(capture.paths, kernels, reasons, strict=True):
        op, case = reopened(path, kernel)
        assert words in op.refusal(case)


def test_a_users_capture_is_replayed_shrunk_and_checked_on(tmp_path):
    x = normal(40, 64)
    x[23, 11] = 200
    with oracle.capture(tmp_path / "calls"):
        user_ops.swiglu_overflows_exp(x)
    (kernel,) = oracle.replay(tmp_path / "calls", out=tmp_path / "out").kernels
    (finding,) = kernel.findings
    assert finding.script and "recorded values of call-000001" in finding.smallest
    (file,) = tmp_path.glob("out/cases/*.safetensors")
    assert torch.equal(safetensors.torch.load_file(file)["x"], x[23:24, [11, 43]])
    targets = [user_ops.honest_swiglu, user_ops.swiglu_overflows_exp]
    again = oracle.replay(tmp_path / "out" / finding.case_file, targets)
    assert [each.verdict for each in again.kernels] == ["pass", "fail"]
    report = oracle.check(targets, inputs=tmp_path / "calls", effort="quick", jobs=1, shard="1/4")
    assert [each.verdict for each in report.kernels] == ["pass", "fail"]


def test_a_users_capture_with_a_wrong_field_is_named(tmp_path):
    with oracle.capture(tmp_path) as capture:
        user_ops.honest_swiglu_in_the_dtype(normal(2, 8))
    fields = json.loads(capture.paths[0].read_text())
    del fields["checksum"]
    capture.paths[0].write_text(json.dumps(fields | {"rws": 3}))
    with pytest.raises(oracle.UsageError, match=r"call-000001.json .* Did you mean 'rows'"):
        plan_on(user_ops.honest_swiglu, tmp_path)


def test_captures_of_format_1_keep_their_values():
    calls, built = read_captures(FORMAT_1), []
    worker.verify(None, [each.source for each in calls])
    for call, kernel in zip(calls, (zoo.rms, zoo.merge, zoo.rope, zoo.norm_cast_last), strict=True):
        op, case = reopened(Path(call.source), kernel)
        assert not op.refusal(case)
        built.append((op.build(case), safetensors.torch.load_file(case.tensors)))
        (bench := bench_of(op)).call(built[-1][0])
        assert bench.score.informative
    (rms, rms_file), (merge, merge_file), (rope, rope_file), (norm, norm_file) = built
    assert torch.equal(rms.tensors["x"], rms_file["x"])
    assert torch.equal(rms.tensors["weight"], rms_file["weight"] + 1)  # Gemma's were recorded
    assert merge.tensors["out_a"].isnan().all((1, 2)).tolist() == [False, True, False]
    assert torch.equal(merge.tensors["lse_a"], merge_file["lse_a"])
    assert torch.equal(rope.table.at(rope.positions), rope_file["cos_sin"].flatten(1))
    torch.testing.assert_close(norm.tensors, norm_file, rtol=0, atol=0)
    assert norm.case.k_eps == pytest.approx(1e-4)


@pytest.mark.parametrize("dtype", [torch.int64, torch.int16, torch.uint8, torch.bool])
def test_the_safetensors_library_agrees_on_integers(dtype):
    whole = torch.tensor([[0, 1, -1], [2**40 + 3, 255, -(2**15)]]).to(dtype)
    tensors = {"odd": whole[0].clone(), "matrix": whole, "number": whole[1, 0].clone()}
    for found in (safetensors.torch.load(encode(tensors)), decode(safetensors.torch.save(tensors))):
        torch.testing.assert_close(found, tensors, rtol=0, atol=0)
