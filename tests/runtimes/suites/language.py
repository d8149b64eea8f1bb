"""The repaired interpreter against torch, and its fast paths against Triton's own front end."""

import itertools
import math
import operator

import numpy as np
import pytest
import torch
import triton
import triton.language as tl
from triton.language import exp2 as exp2_by_another_name
from triton.language.extra import libdevice
from triton.language.extra.cuda.libdevice import tanh as nvidia_tanh

from oracle.declare import Unsupported
from oracle.runtimes.triton_repair import launch, shortcuts

BF16, E4M3, E5M2 = torch.bfloat16, torch.float8_e4m3fn, torch.float8_e5m2


def assert_same(actual, expected):
    torch.testing.assert_close(actual.double(), expected.double(), rtol=0, atol=0, equal_nan=True)


def normal(dtype=torch.float32, size=256, seed=0):
    return torch.randn(size, generator=torch.Generator().manual_seed(seed)).to(dtype)


@triton.jit
def elementwise(xs, ys, out, function: tl.constexpr, SIZE: tl.constexpr):
    i = tl.arange(0, SIZE.value)
    tl.store(out + i, function(tl.load(xs + i), tl.load(ys + i)))


def apply(function, x, y=None, dtype=torch.float32):
    out = torch.empty(len(x), dtype=dtype)
    elementwise[(1,)](x, x if y is None else y, out, function, len(x))
    return out


@pytest.mark.parametrize("dtype", [BF16, torch.float16, E4M3, E5M2])
@pytest.mark.parametrize("source", [BF16, torch.float16])
def test_every_16_bit_value_is_cast_as_torch_casts_it_but_fp8_saturates(source, dtype):
    x = torch.arange(2**16).to(torch.int16).view(source)
    most = torch.finfo(dtype).max if dtype.itemsize == 1 else math.inf
    assert_same(apply(lambda x, _: x, x, dtype=dtype), x.float().clamp(-most, most).to(dtype))


def test_rounding_towards_zero_drops_the_low_bits():
    x = normal() * 1e30
    cut = apply(lambda x, _: x.to(tl.bfloat16, fp_downcast_rounding="rtz"), x)
    assert_same(cut, (x.view(torch.int32) & -(2**16)).view(torch.float32))


def test_casts_between_floats_and_integers():
    x = torch.tensor([math.nan, math.inf, -math.inf, -2.75], dtype=BF16)
    assert apply(lambda x, _: x, x, dtype=torch.int32).tolist() == [0, 2**31 - 1, -(2**31), -2]
    large = torch.tensor([40000.0, -40000.0, 300.0, -1.5])  # a GPU converts to 16 bits first
    assert apply(lambda x, _: x, large, dtype=torch.int8).tolist() == [-1, 0, 44, -1]
    assert apply(lambda x, _: x, large, dtype=torch.uint8).tolist() == [64, 0, 44, 0]
    assert apply(lambda x, _: x, large, dtype=torch.int16).tolist() == [32767, -32768, 300, -1]
    codes = torch.arange(-128, 128, dtype=torch.int8)
    assert_same(apply(lambda x, _: x, codes, dtype=BF16), codes)


@pytest.mark.parametrize("dtype", [BF16, torch.float16, torch.float32])
@pytest.mark.parametrize(
    ("ours", "torchs"),
    [
        *((op, op) for op in (operator.add, operator.sub, operator.mul, operator.lt, operator.ne)),
        (lambda x, y: 1.5 - x, lambda x, y: 1.5 - x),
        (lambda x, y: tl.abs(-x), lambda x, y: x.abs()),
        (lambda x, y: tl.maximum(x, y), torch.fmax),
        (lambda x, y: tl.minimum(x, y, tl.PropagateNan.ALL), torch.minimum),
        (lambda x, y: tl.clamp(x, -1.0, 0.5), lambda x, y: x.nan_to_num(-1).clamp(-1, 0.5)),
        (lambda x, y: tl.where(~(x > y), x, 0.25), lambda x, y: x.where(~(x > y), 0.25)),
        (lambda x, y: tl.fma(x, y, y), lambda x, y: (x.double() * y + y).to(x.dtype)),
        (lambda x, y: y - tl.min(x), lambda x, y: y.float() - x[1:].min()),
        (lambda x, y: tl.argmax(y, 0), lambda x, y: y.argmax().expand(len(y))),
    ],
)
def test_float_operations_match_torch(ours, torchs, dtype):
    x, y = normal(dtype), normal(dtype, seed=1)
    x[0] = math.nan
    assert_same(apply(ours, x, y), torchs(x, y))


def test_long_bfloat16_sums_do_not_stall():
    ones = torch.ones(1024, dtype=BF16)
    assert apply(lambda x, _: tl.sum(x), ones)[0] == 1024
    assert apply(lambda x, _: tl.cumsum(x, 0, reverse=True), ones)[0] == 1024


def test_a_running_sum_of_one_sign_may_turn_back_as_on_a_gpu():
    sums = apply(lambda x, _: tl.cumsum(x, 0), torch.tensor([-0.1, -0.1, -0.5, 0]))
    assert 0 < sums[3] - sums[2] < 1e-7


@triton.jit
def larger(a, b):
    return tl.where(a > b, a, b)


def test_custom_reductions_and_scans_see_values_and_not_bits():
    x = normal(BF16, 16)
    assert apply(lambda x, _: tl.reduce(x, 0, larger), x)[0] == x.max()
    assert_same(apply(lambda x, _: tl.associative_scan(x, 0, larger), x), x.cummax(0).values)


@triton.jit
def larger_by_a_branch(a, b):
    if a > b:
        return a
    return b


@pytest.mark.parametrize("combine", [larger, larger_by_a_branch])
@pytest.mark.parametrize("axis", [0, 1, -1, None])
@pytest.mark.parametrize("keep", [False, True])
def test_a_custom_reduction_takes_any_axis(combine, axis, keep):
    x, shapes = normal(size=32), []

    def spread(x, _):
        best = tl.reduce(x.reshape(4, 8), axis, combine, keep_dims=keep)
        shapes.append(tuple(map(int, best.shape)))
        best = best if keep or axis is None else tl.expand_dims(best, axis)
        return (tl.zeros((4, 8), tl.float32) + best).reshape(32)

    axes = (0, 1) if axis is None else axis
    assert_same(apply(spread, x), x.view(4, 8).amax(axes, keepdim=True).expand(4, 8).flatten())
    assert shapes == [x.view(4, 8).amax(axes, keepdim=keep).shape]


@triton.jit
def one_after_the_other(factor, shift, next_factor, next_shift):
    return factor * next_factor, shift * next_factor + next_shift


@pytest.mark.parametrize("reverse", [False, True])
def test_a_scan_of_pairs_keeps_their_order(reverse):
    def recurrence(x, y):
        pairs = x.reshape(2, 16), y.reshape(2, 16)
        return tl.associative_scan(pairs, 1, one_after_the_other, reverse)[1].reshape(32)

    factors, shifts = normal(size=32).sign(), (normal(size=32, seed=1) * 9).round()
    expected, state = torch.empty(2, 16), 0
    for at in range(16)[:: -1 if reverse else 1]:
        expected[:, at] = state = state * factors[at::16] + shifts[at::16]
    assert_same(apply(recurrence, factors, shifts), expected.flatten())


def test_a_branch_in_a_scan_is_taken_by_each_element():
    x = normal(size=16)
    largest = apply(lambda x, _: tl.associative_scan(x, 0, larger_by_a_branch), x)
    assert_same(largest, x.cummax(0).values)


def test_a_block_is_sorted():
    x = normal(size=2048)
    assert_same(apply(lambda x, _: tl.sort(x), x), x.sort().values)


@pytest.mark.parametrize("dtype", [BF16, torch.float16, E4M3, E5M2, torch.int8])
def test_dots_accumulate_widely(dtype):
    def dot(x, y):
        return tl.dot(x.reshape(32, 32), y.reshape(32, 32)).reshape(1024)

    x, y = ((normal(size=1024, seed=seed) * 20).round().to(dtype) for seed in (0, 1))
    assert_same(apply(dot, x, y), (x.double().view(32, 32) @ y.double().view(32, 32)).flatten())


@pytest.mark.parametrize("dtype", [BF16, torch.float16, torch.float32])
def test_atomic_additions_to_one_address_all_count(dtype):
    @triton.jit
    def add(out):
        i = tl.arange(0, 8)
        tl.atomic_add(out + i % 2, tl.full([8], 1.5, tl.float32), mask=i < 7)

    out = torch.ones(2, dtype=dtype)
    add[(2,)](out)
    assert out.tolist() == [13, 10]


def test_libdevice_and_other_names_for_the_language():
    @triton.jit
    def functions(x, _):
        return libdevice.tanh(x) + nvidia_tanh(x) + exp2_by_another_name(x) + libdevice.pow(x, 2.0)

    x = normal()
    torch.testing.assert_close(apply(functions, x), 2 * x.tanh() + x.exp2() + x * x)


@pytest.mark.parametrize(
    "function",
    [
        lambda x, _: libdevice.j0(x),
        lambda x, _: tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [x], tl.float32, True, 1),
    ],
)
def test_what_cannot_be_interpreted_is_refused_and_not_blamed(function):
    with pytest.raises(Unsupported, match="run on a GPU"):
        apply(function, normal())


def test_python_syntax_means_what_it_does_to_the_compiler():
    limit = tl.constexpr(1.0)

    @triton.jit
    def choose(x, y):
        inside = (-limit < x < limit and not y > 0) or x > 2
        return tl.where(inside, min(x, y), max(x, y, 0.5))

    x, y = normal(), normal(seed=1)
    inside = ((x.abs() < 1) & (y <= 0)) | (x > 2)
    assert_same(apply(choose, x, y), x.minimum(y).where(inside, x.maximum(y).clamp(min=0.5)))


def test_arguments_and_counters_have_the_compilers_types():
    @triton.jit
    def types(out, wide: tl.int64, narrow, large, flag):
        tl.store(out, wide * narrow)
        tl.store(out + 1, -large)
        tl.store(out + 2, ~flag)
        for step in tl.range(narrow, narrow + 1, num_stages=2):
            tl.store(out + 3, step * 65536)

    out = torch.zeros(4, dtype=torch.int64)
    types[(1,)](out, 65536, 32768, 2**31 + 1, True)
    assert out.tolist() == [2**31, -(2**31) - 1, 0, -(2**31)]


def test_lanes_that_are_masked_off_hold_zero_as_on_a_gpu():
    @triton.jit
    def total(x, n):
        i = tl.arange(0, 8)
        tl.store(x, tl.sum(tl.load(x + i, mask=i < n)))

    x = torch.ones(8)
    total[(1,)](x, 3)
    assert x[0] == 3


def test_only_a_constant_step_counts_down():
    @triton.jit
    def count(out, n, step, STEP: tl.constexpr):
        for _ in range(n, 0, -step):
            tl.store(out, tl.load(out) + 1)
        for _ in tl.range(n, 0, -STEP):
            tl.store(out + 1, tl.load(out + 1) + 1)

    for step, expected in [(2, [0, 2]), (1, [4, 4])]:  # an argument of 1 is compiled as a constant
        out = torch.zeros(2)
        count[(1,)](out, 4, step, step)
        assert out.tolist() == expected


@pytest.mark.parametrize("packs_k", [True, False])
def test_scaled_dots_decode_their_operands_and_scales(packs_k):
    @triton.jit
    def block(x, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
        return x + tl.arange(0, ROWS)[:, None] * COLUMNS + tl.arange(0, COLUMNS)[None, :]

    @triton.jit
    def dot(a, b, scales, out, ROWS: tl.constexpr, PACKS_K: tl.constexpr):
        x, y = tl.load(block(a, 32, 64)), tl.load(block(b, ROWS, 1024 // ROWS))
        s = tl.load(block(scales, 32, 2))
        tl.store(block(out, 32, 32), tl.dot_scaled(x, s, "e4m3", y, s, "e2m1", rhs_k_pack=PACKS_K))

    a = normal(E4M3, 2048).view(32, 64)
    codes = (torch.arange(2048) * 7 % 37 % 16).view(64, 32).to(torch.uint8)
    low, high = (codes[::2], codes[1::2]) if packs_k else (codes[:, ::2], codes[:, 1::2])
    scales, out = (125 + torch.arange(64) % 5).view(32, 2).to(torch.uint8), torch.empty(32, 32)
    dot[(1,)](a, low | high << 4, scales, out, len(low), packs_k)
    sizes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6]).double()
    factors = (2.0 ** (scales.double() - 127)).repeat_interleave(32, 1)
    b = torch.cat([sizes, -sizes])[codes.long()]
    assert_same(out, ((a.double() * factors) @ (b * factors.T)).float())


def test_autotuned_kernels_run_once_in_their_first_configuration():
    @triton.autotune([triton.Config({"STEP": step}, num_warps=2) for step in (3, 5)], key=["n"])
    @triton.heuristics({"EVEN": lambda arguments: arguments["n"] % 2 == 0})
    @triton.jit
    def bump(x, n, STEP: tl.constexpr, EVEN: tl.constexpr):
        if EVEN:
            tl.store(x, tl.load(x) + STEP)

    x = torch.zeros(1)
    bump[lambda meta: (meta["n"],)](x, 2)
    assert x.item() == 6


def test_descriptors_pad_and_clip():
    @triton.jit
    def double(x):
        rows = tl.make_tensor_descriptor(x, [3, 8], [8, 1], [4, 8])
        rows.store([0, 0], rows.load([0, 0]) * 2)

    x = normal(BF16, 32)
    expected = torch.cat([x[:24] * 2, x[24:]])
    double[(1,)](x)
    assert_same(x, expected)


def test_the_language_is_restored_after_a_failed_launch():
    before = dict(vars(tl.tensor)), tl.load
    with pytest.raises(ZeroDivisionError):
        apply(lambda x, y: 1 // 0, normal())
    assert (dict(vars(tl.tensor)), tl.load) == before


@pytest.mark.parametrize("name", shortcuts.OPERATORS)
def test_fast_operators_agree_with_tritons(name):
    stock = tl.tensor.__dict__

    def outcome(method, *operands, **semantic):
        try:
            result = method(*operands, **semantic)
        except Exception as error:
            return type(error)
        return str(result.type), result.handle.data.dtype, str(result.handle.data.tolist())

    methods = {each: stock[each] for each in (f"__{name}__", f"__r{name}__") if each in stock}
    with launch._language(), np.errstate(all="ignore"):
        block = tl.arange(0, 4) * 1_000_000_007 - 5
        tensors = [block, block[:, None].to(tl.int64), block / 3, block > 0, tl.sum(block)]
        tensors += [block.to(tl.bfloat16), block.to(tl.int64).to(tl.pointer_type(tl.float16))]
        numbers = [3, -7, 0, 2**31, 0.1, -0.0, 1e-40, 1e39, math.inf, True, tl.constexpr(2)]
        for method, a, b in itertools.product(methods, tensors, tensors + numbers):
            slow = outcome(methods[method], a, b, _semantic=launch.interpreter.interpreter_semantic)
            assert outcome(getattr(tl.tensor, method), a, b) == slow, (method, a.type, b)
