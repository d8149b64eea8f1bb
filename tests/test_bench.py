"""`oracle bench`: who gets a time, and what is made of the times."""

import functools
import json
import math
import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch

from oracle.core import registry
from oracle.core.workloads import WORKS
from oracle.declare import UsageError
from oracle.models.presets import MODELS
from oracle.report.timings import FASTEST_PEER, Benchmark, Ceilings, Shape, Timing, read_benchmark
from oracle.tools.bench import clock, derived, figures, models, text
from oracle.tools.bench.request import Declared, Request

ROOT = Path(__file__).parents[1]
KERNELS = "tests/bench_kernels.py"
PEER = f"{KERNELS}:plans"
SMALL = ("--heads", "4/2", "--head-size", "32")
OTHERS = {"triton": "triton:rope", "jax": "tests/bench_kernels_jax.py"}
OTHERS = {package: target for package, target in OTHERS.items() if find_spec(package)}
USUAL = (["bfloat16", "float16"], ["auto"], [])


def declared(op):
    bound = registry.unbound(op)
    dtypes = bound.axes()["dtype"]
    return Declared(op, dtypes, *USUAL[1:], functools.partial(derived.lay_out, bound))


def oracle(*arguments):
    environment = {**os.environ, "PYTHONPATH": str(ROOT)}
    command = [sys.executable, "-m", "oracle", *map(str, arguments)]
    return subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """One run of every kind of kernel: the command's result, its folder and its figures."""
    out = tmp_path_factory.mktemp("bench")
    shapes = ("decode:3x40", "decode:1x4096", "cache_write:40", "rms_norm:2", "rope:2")
    shapes += ("cubed:rows=5,width=40",)
    done = oracle(
        *("bench", "--target", KERNELS, "--against", PEER, "--out", out, *SMALL),
        *(f"--shape={shape}" for shape in shapes),
        *("--timeout", 10, *(f"--target={each}" for each in OTHERS.values())),
    )
    return done, out, read_benchmark(out)


def timings(benchmark, name):
    found = (timing for shape in benchmark.shapes for timing in shape.timings)
    return [timing for timing in found if timing.name == name and not timing.peer]


@pytest.mark.parametrize("name", ["right", "plans", "numpy_write", "cubes"])
def test_a_right_kernel_is_timed_on_each_of_its_shapes(run, name):
    done, _, benchmark = run
    found = timings(benchmark, name)
    assert len(found) == (2 if name in ("right", "plans") else 1)
    for timing in found:
        assert timing.status == "timed" and timing.worst_share <= 1
        assert min(timing.samples) <= timing.microseconds <= max(timing.samples)
        assert timing.ceiling_share > 0 and f"{timing.microseconds:,.1f}" in done.stdout


def test_a_ratio_is_the_peers_time_over_the_kernels(run):
    for shape in run[2].shapes[:2]:
        ours, theirs = (next(t for t in shape.timings if t.peer == p) for p in (None, PEER))
        expected = pytest.approx(theirs.microseconds / ours.microseconds, rel=1e-3)
        assert ours.speed_over == {PEER: expected, FASTEST_PEER: expected}


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("loses_a_key_when_long", "4,096 keys"),
        ("reads_whole_pages", "1 on 17"),
        ("wears_out", "After many calls"),
        ("crashes", "SIGABRT"),
        ("hangs", "did not return"),
    ],
)
def test_a_wrong_kernel_gets_no_time_on_any_shape(run, name, words):
    done, out, benchmark = run
    found = timings(benchmark, name)
    (wrong,) = [timing for timing in found if timing.status == "wrong"]
    assert words in wrong.reason and (out / wrong.case_file).is_file()
    assert all(timing.microseconds is None and not timing.samples for timing in found)
    assert done.returncode == 1 and not benchmark.errors


def test_the_case_of_a_wrong_kernel_replays(run):
    _, out, benchmark = run
    case = timings(benchmark, "loses_a_key_when_long")[1].case_file
    assert oracle("replay", out / case).returncode == 1


def test_work_that_is_not_done_on_hardware_gets_no_time(run):
    assert {(t.status, t.mode) for t in timings(run[2], "only_compiles")} == {
        ("not_timed", "compiled only")
    }
    assert {timing.status for timing in timings(run[2], "works_in_its_plan")} == {"refused"}


@pytest.mark.skipif(torch.cuda.is_available(), reason="Triton is interpreted only without a GPU")
def test_an_interpreted_kernel_gets_no_time(run):
    pytest.importorskip("triton")
    (timing,) = timings(run[2], "rope")
    assert (timing.status, timing.mode, timing.microseconds) == ("not_timed", "interpreted", None)


def test_jax_kernels_that_donate_are_timed_in_a_chain_if_they_can_be_traced(run):
    pytest.importorskip("jax")
    for name, method in (("traceable", "jitted chain"), ("untraceable", "plain calls")):
        assert timings(run[2], name)[0].method.startswith(method)


@pytest.mark.parametrize(
    ("others", "code"),
    [
        ([Timing("a", "y", status="refused"), Timing("a", "z", mode="interpreted")], 0),
        ([Timing("b", "y", status="refused")], 3),
        ([Timing("b", "y", mode="interpreted")], 3),
        ([Timing("a", "y", mode="hardware", reason="out of memory")], 3),
        ([Timing("b", "y", peer="b", status="wrong")], 1),
    ],
)
def test_a_missing_time_shows_in_the_exit_code(others, code):
    shape = Shape("decode", "m", "", timings=[Timing("a", "x", status="timed"), *others])
    assert Benchmark(shapes=[shape]).exit_code == code


@pytest.mark.parametrize("cache_dtype", ["auto", "int8"])
@pytest.mark.parametrize("model", [model.name for model in MODELS])
def test_every_work_of_every_model_is_a_valid_case(model, cache_dtype):
    ops = {op for work in WORKS.values() for op in (*work.ops, *work.latent_ops)}
    request = Request(models=[model], cache_dtype=cache_dtype)
    tasks = request.tasks([declared(op) for op in ops], on_cpu=False)
    assert len(tasks) >= 6
    for task in tasks:
        for op in map(registry.unbound, task.ops):
            for case in task.lay_out().cases + task.lay_out(uneven=True).cases:
                assert op.parse(case).dtype == op.axes()["dtype"][0]


@pytest.mark.parametrize(
    ("shape", "flags", "megabytes", "gigaflops"),
    [
        ("decode:8x8192", {}, 268.57, 1.0737),
        ("decode:8x8192", {"cache_dtype": "fp8", "window": 4096}, 67.24, 0.5369),
        ("prefill:4x4096", {}, 335.54, 549.89),
        ("prefill:1x2+3", {"window": 4}, 0.053248, 8 * 4 * 32 * 128e-9),
        ("cache_write:16384", {}, 134.22, 0),
        ("qk_norm:16384", {}, 335.54, 0),
    ],
)
def test_the_cost_of_a_shape(shape, flags, megabytes, gigaflops):
    kernels = [declared(op) for op in ("paged_attention", "cache_write", "qk_norm")]
    (task,) = Request([shape], **flags).tasks(kernels, on_cpu=False)
    layout = task.lay_out()
    assert (layout.bytes / 1e6, layout.flops / 1e9) == pytest.approx((megabytes, gigaflops), 1e-4)


@pytest.mark.parametrize(
    ("shape", "megabytes"),
    [("delta_rule:128x1", 540.04), ("ssm:1x2048", 84.41), ("causal_conv:128x1", 16.777)],
)
def test_a_recurrent_step_has_its_own_usual_model_and_counts_its_states(shape, megabytes):
    (task,) = Request([shape]).tasks([declared(shape.partition(":")[0])], on_cpu=False)
    assert task.lay_out().bytes / 1e6 == pytest.approx(megabytes, 1e-4)
    assert not Request([shape], ["llama3"]).tasks([declared(task.ops[0])], on_cpu=False)


def test_a_peer_that_refuses_many_shapes_gets_one_line():
    def shape(size):
        refused = [Timing("t", "k", peer, status="refused", reason="no") for peer in (None, "them")]
        return Shape("decode", "m", size, timings=refused)

    benchmark = Benchmark(shapes=[shape("1"), shape("2")])
    printed = [text.shape_text(each, Path()) for each in benchmark.shapes]
    assert all(each.endswith("REFUSED  t:k: no") for each in printed)
    assert text.summary_text(benchmark).count("REFUSED  them (k on 2 shapes): no") == 1


def test_a_size_is_the_usual_one_unless_no_kernel_takes_that():
    def chosen(*kernels):
        (task,) = Request(["decode:1x1"]).tasks(
            [Declared("paged_attention", *k) for k in kernels], True
        )
        return task.dtype, task.cache_dtype, task.page_size

    odd = (["float32"], ["int8"], [64])
    assert chosen(odd, odd, USUAL) == ("bfloat16", "auto", 16)
    assert chosen(odd) == ("float32", "int8", 64)


@pytest.mark.parametrize("call", [5e-6, 5e-4, 2e-3])
def test_the_cost_of_starting_and_waiting_is_not_in_a_chains_time(monkeypatch, call):
    spent = []
    monkeypatch.setattr(clock.time, "perf_counter", lambda: sum(spent))
    chain = clock.Chain(lambda: spent.append(8 * call), lambda _: spent.append(1e-4), 8)
    assert clock.sample(chain) == pytest.approx([call] * clock.SAMPLES)


def test_shares_ratios_and_means():
    def shape(flops, *times):
        kernels = (("mine", None), ("slow", "theirs"), ("fast", "theirs"), ("other", "others"))
        found = [Timing("t", name, peer, device="card") for name, peer in kernels]
        for timing, time in zip(found, times, strict=True):
            figures.record(timing, [time * 1e-6 * x for x in (1, 0.9, 1.1, 5, 0.5)], "")
        made = Shape("decode", "m", "", "", 10**8, flops, {"dtype": "float16"}, found)
        figures.compare(made, [Ceilings("card", 2000, {"float16": 100})])
        return made

    first, second = shape(0, 100, 900, 200, 400), shape(15 * 10**9, 200, 900, 800, 100)
    assert [(s.timings[0].ceiling_share, s.timings[0].limit) for s in (first, second)] == [
        (0.5, "bandwidth"),
        (0.75, "flops"),
    ]
    assert first.timings[0].spread == 0.2
    means = {mean.peer: mean.speed_over for mean in figures.means([first, second])}
    expected = {"theirs": math.sqrt(8), "others": math.sqrt(2), FASTEST_PEER: 1}
    assert means == pytest.approx(expected, 1e-4)


@pytest.mark.parametrize(
    ("name", "model"),
    [("Llama 3", "llama3-8b"), ("QWEN3_32B", "qwen3-32b"), ("gemma", "gemma3-12b")],
)
def test_a_model_is_found_however_it_is_spelt(name, model):
    assert models.named(name)[0].name == model


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ({"shapes": ["decod"]}, "Did you mean 'decode'"),
        ({"shapes": ["8x8192"]}, "decode:8x8192"),
        ({"shapes": ["decode:8x"]}, "cannot read"),
        ({"shapes": ["decode:0x5"]}, "limits"),
        ({"shapes": ["decode:8x5+3"]}, "cannot read"),
        ({"models": ["lama3"]}, "llama3-8b"),
        ({"heads": "32/5"}, "do not divide"),
        ({"heads": "many"}, "32/8"),
        ({"page_size": 0}, "--page-size"),
        ({"softcap": math.nan}, "--softcap"),
        ({"dtype": "int4"}, "bfloat16"),
        ({"op": "tpu_page_size"}, "paged_attention"),
    ],
)
def test_a_mistake_is_named_before_anything_runs(flags, words):
    with pytest.raises(UsageError, match=words):
        Request(**flags).check_names(["paged_attention"])


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda fields: fields.update(format=2), "upgrade"),
        (lambda fields: fields.pop("kind"), "not a bench.json"),
        (lambda fields: fields["shapes"][0].update(bytes="many"), "bytes"),
        (lambda fields: fields["shapes"][0]["timings"][0].update(status="wrong"), "contradicts"),
    ],
)
def test_a_damaged_file_is_refused(run, tmp_path, damage, words):
    fields = json.loads((run[1] / "bench.json").read_text())
    damage(fields)
    (tmp_path / "bench.json").write_text(json.dumps(fields))
    with pytest.raises(UsageError, match=words):
        read_benchmark(tmp_path)


def test_a_config_is_timed_by_kind_of_layer(tmp_path):
    sizes = {"num_attention_heads": 4, "hidden_size": 128, "sliding_window": 9, "sinks": True}
    kinds = ["sliding_attention", "linear_attention", "full_attention"]
    (tmp_path / "config.json").write_text(json.dumps(sizes | {"layer_types": kinds}))
    request = Request(models=[str(tmp_path)], shapes=["decode:2x64"])
    tasks = request.tasks([Declared("paged_attention", *USUAL)], on_cpu=True)
    cases = [registry.unbound("paged_attention").parse(x.lay_out().cases[0]) for x in tasks]
    assert [(x.heads, x.window, len(x.sinks)) for x in cases] == [((4, 4), 9, 4), ((4, 4), None, 4)]
