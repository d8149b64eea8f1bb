"""What the interpreter could run, and an H100 could not, is a fault with the compiler's words."""

import sys
from types import ModuleType

import pytest
import torch
import triton
import triton.language as tl

from oracle.declare import Unsupported, UsageError
from oracle.runtimes import autotune, compiled, triton_compile
from oracle.runtimes.interpreters import Fault, watch
from oracle.runtimes.triton_compile import stages

LIMIT = 3
settings = ModuleType("settings")


def run(kernel, *args, x=None, **kwargs):
    x = torch.ones(2**16, dtype=torch.float16) if x is None else x
    with watch({"x": x}):
        kernel[(1,)](x, *args, **kwargs)
    return x[0].item()


@triton.jit
def square(x, N: tl.constexpr):
    i = tl.arange(0, N)
    tile = tl.load(x + i[:, None] * N + i[None, :])
    return tl.sum(tl.dot(tile, tile))


@triton.jit
def small_dot(x, n):
    tl.store(x, square(x, 4))


@triton.jit
def widens(x, n):
    offset = 0
    for i in range(n):
        offset += i.to(tl.int64)
    tl.store(x, offset)


@triton.jit
def breaks(x, n):
    for _ in range(n):
        break


@triton.jit
def plain_global(x, n):
    tl.store(x, LIMIT)


@triton.jit
def one_branch(x, n):
    if n > 0:
        value = tl.load(x)
    tl.store(x, value)


def not_jitted(x):
    return x


@triton.jit
def calls_python(x, n):
    tl.store(not_jitted(x), 1)


@pytest.mark.parametrize(
    ("kernel", "words"),
    [
        (small_dot, r"`return tl.sum\(tl.dot\(tile, tile\)\)`.*K >= 16$"),
        (widens, r"`for i in range\(n\):`.*offset.*int64"),
        (breaks, "`break`.*unsupported AST node type: Break"),
        (plain_global, r"`tl.store\(x, LIMIT\)`.*global variable LIMIT"),
        (one_branch, r"`tl.store\(x, value\)`.*value is not defined"),
        (calls_python, "`def calls_python.*Unsupported function referenced"),
    ],
)
def test_the_front_end_names_the_line_every_time(kernel, words):
    for _ in range(2):
        with pytest.raises(Fault, match=rf"rejections\.py:\d+, {words}") as caught:
            run(kernel, 4)
        assert caught.value.symptom == "triton-compile"


def test_the_compiler_sees_nothing_of_the_interpreter():
    @triton.jit
    def builtins(x, n):
        tl.store(x, max(min(n, 7), tl.arange(0, 4).max()) + tl.extra.libdevice.tanh(0.0 * n))

    assert [run(builtins, n) for n in (2, 2**40)] == [3, 7]


@pytest.mark.parametrize(("bad", "good"), [(1, 2), (2**31, 2**31 - 1), (None, 16)])
def test_a_launch_is_specialised_as_on_a_gpu(bad, good):
    @triton.jit
    def narrow(x, n):
        tl.static_assert(n.dtype == tl.int32)  # a constant, as 1 and None are, has no dtype
        tl.store(x, 2)

    assert run(narrow, good) == 2
    with pytest.raises(Fault):
        run(narrow, bad)


@triton.jit
def product(x, stride, n, TILE: tl.constexpr):
    i = tl.arange(0, TILE)
    at = x + i[:, None] * stride + i[None, :]
    total = tl.zeros([TILE, TILE], tl.float32)
    for step in range(n):
        total = tl.dot(tl.load(at + step * 16), tl.load(at + step * 32), total)
    tl.store(x, tl.max(total))


def test_shared_memory_is_what_the_compiler_needs_for_this_alignment():
    deep = {"TILE": 128, "num_stages": 4, "num_warps": 8}
    assert run(product, 129, 2, **deep) == 256  # loads of two bytes are not pipelined
    with pytest.raises(
        Fault, match=r"product .* 262,144 bytes of shared memory.*232,448"
    ) as caught:
        run(product, 128, 2, **deep)
    assert caught.value.symptom == "triton-out-of-resources"


def test_a_launcher_may_catch_what_triton_raises():
    x = torch.ones(2**16, dtype=torch.float16)
    with watch({"x": x}), pytest.raises(triton.OutOfResources, match="threads"):
        product[(1,)](x, 16, 2, 16, num_warps=64)


def tuned(*configs):
    chosen = [triton.Config({"TILE": tile}, num_warps=8, num_stages=4) for tile in configs]
    return triton.autotune(chosen, key=[])(triton.heuristics({"n": lambda _: 2})(product))


def test_a_tuner_skips_what_does_not_fit_and_forgets_its_choice():
    kernel = tuned(128, 16)
    assert [run(kernel, stride) for stride in (129, 128, 129)] == [256, 32, 256]
    with pytest.raises(Fault, match="shared memory"):
        run(tuned(128, 128), 128)
    kernel = tuned(16, 8)
    second = autotune.label(kernel, kernel.configs[1])
    with autotune.choosing([second], 0), pytest.raises(Fault, match="K >= 16"):
        run(kernel, 128)


def test_only_a_whole_compile_meets_the_assembler_and_names_the_chip():
    @triton.jit
    def assembles(x, n):
        if n > 9:
            tl.inline_asm_elementwise("nonsense $0;", "=r", [], tl.int32, False, 1)

    compiled.chips.clear()
    run(assembles, 4)
    with compiled.as_far_as("whole"):
        with pytest.raises(Fault, match="nonsense"):
            run(assembles, 4)
        assert not compiled.chips
        run(product, 16, 2, 16)
    assert compiled.chips == {"sm_90"}


def test_a_receipt_serves_other_processes_until_a_constant_changes(monkeypatch):
    def reads_setting(x):
        tl.store(x, square(x, settings.N))

    settings.N, events = tl.constexpr(16), []
    monkeypatch.setattr(compiled, "listeners", [events.append])
    for _ in range(2):
        triton_compile._errors.clear()
        run(triton.jit(reads_setting))
        assert events == [True, False]
    settings.N = tl.constexpr(8)
    with pytest.raises(Fault, match="K >= 16"):
        run(triton.jit(reads_setting))


def test_a_broken_compiler_blames_no_kernel(monkeypatch):
    triton_compile._require_compiler.cache_clear()
    monkeypatch.setattr(stages, "_context", lambda: sys.no_such_thing)
    with pytest.raises(UsageError, match="not at fault"):
        run(product, 16, 2, 32)


def test_an_option_for_amd_is_refused():
    with pytest.raises(Unsupported, match="waves_per_eu"):
        run(product, 16, 2, 16, waves_per_eu=2)
