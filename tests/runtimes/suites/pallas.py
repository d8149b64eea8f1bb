"""Pallas calls that ask for no interpreter are given the one that suits them, with its checks."""

import jax
import jax.numpy as jnp
import pytest
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from oracle.runtimes import pallas_checks
from oracle.runtimes.interpreters import Fault, watch

X = jnp.arange(8 * 128, dtype=jnp.float32).reshape(8, 128)
LIKE_X = jax.ShapeDtypeStruct(X.shape, X.dtype)


def test_a_portable_kernel_runs_under_jit():
    def double(source, target):
        target[...] = 2 * source[...]

    assert (jax.jit(pl.pallas_call(double, LIKE_X))(X) == 2 * X).all()


def right(source, target, done, flag):
    copy = pltpu.make_async_copy(source, target, done)
    copy.start()
    copy.wait()


def early_read(source, target, done, flag):
    copy = pltpu.make_async_copy(source, target, done)
    copy.start()
    early = target[...]
    copy.wait()
    target[...] = early


def early_write(source, target, done, flag):
    copy = pltpu.make_async_copy(source, target, done)
    copy.start()
    target[...] = jnp.zeros(X.shape)
    copy.wait()


def dangling_prefetch(source, target, done, flag):
    right(source, target, done, flag)
    pltpu.make_async_copy(source, target, done).start()


def spare_signal(source, target, done, flag):
    right(source, target, done, flag)
    pl.semaphore_signal(flag, 3)


def copy_page(body, page=1, **options):
    grid = pltpu.PrefetchScalarGridSpec(
        num_scalar_prefetch=1,
        grid=(1,),
        in_specs=[pl.BlockSpec(memory_space=pl.ANY)],
        out_specs=pl.BlockSpec(X.shape, lambda *_: (0, 0)),
        scratch_shapes=[pltpu.SemaphoreType.DMA, pltpu.SemaphoreType.REGULAR],
    )

    def paged(pages, source, *others):
        body(source.at[pages[0]], *others)

    call = pl.pallas_call(paged, LIKE_X, grid_spec=grid, **options)
    with watch({}):
        return call(jnp.array([page]), jnp.stack([X, -X])).block_until_ready()


def test_a_tpu_kernel_has_its_bounds_checked_and_a_failure_does_not_linger():
    with pytest.raises(Fault, match="outside a buffer") as caught:
        copy_page(right, page=2)
    assert caught.value.symptom == "out-of-bounds-load"
    assert (copy_page(right) == -X).all()


@pytest.mark.parametrize(
    ("body", "symptom", "words"),
    [
        (early_read, "race", r"write of VMEM at pallas.py:\d+ races with the read at pallas.py:"),
        (dangling_prefetch, "unawaited-copy", r"starts at pallas.py:\d+ is never waited for"),
        (spare_signal, "nonzero-semaphore", "a semaphore at 3"),
    ],
)
def test_what_the_interpreter_only_prints_is_a_fault(body, symptom, words):
    with pytest.raises(Fault, match=words) as caught:
        copy_page(body)
    assert caught.value.symptom == symptom


def test_a_copy_of_nothing_needs_no_wait():
    def body(source, target, done, flag):
        right(source, target, done, flag)
        nothing = pl.ds(0, pl.program_id(0))
        pltpu.make_async_copy(source.at[nothing], target.at[nothing], done).start()

    assert (copy_page(body) == -X).all()


def test_a_kernel_that_names_the_interpreter_is_checked_for_races_too():
    with pytest.raises(Fault, match="races with the write"):
        copy_page(early_write, interpret=pltpu.InterpretParams())
    with pytest.raises(Fault, match="races with the write"), pltpu.force_tpu_interpret_mode():
        copy_page(early_write)


def test_the_race_check_ends_when_a_launch_has_spent_its_comparisons(monkeypatch):
    def late_race(*refs):
        pl.loop(0, 20)(lambda _: right(*refs))
        early_read(*refs)

    with pytest.raises(Fault, match="races"):
        copy_page(late_race)
    monkeypatch.setattr(pallas_checks, "MAX_COMPARISONS", 50)
    assert (copy_page(late_race) == -X).all()
