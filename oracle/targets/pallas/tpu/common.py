"""How the TPU's kernels are declared and launched, with a TPU or without one."""

from collections.abc import Callable

import jax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from oracle.runtimes import pallas_interpreter, tpu_compile
from oracle.targets.pallas.buckets import Array, Ref, bucketed

ON_TPU = jax.default_backend() == "tpu"
# A TPU has no float16. Beside a GPU, the interpreter still runs on the CPU.
OPTIONS = {
    "framework": "jax",
    "device": "tpu" if ON_TPU else "cpu",
    "dtypes": ("bfloat16", "float32"),
}
VMEM_BYTES = 96 * 2**20  # of the 128 MiB in a v5e or a v6e
IN_HBM = pl.BlockSpec(memory_space=pl.ANY)
CHECKS = pltpu.InterpretParams(
    detect_races=True, out_of_bounds_reads="raise", uninitialized_memory="nan"
)


def tpu_call(body: Callable[..., None], *operands: Array, **options: object) -> Array:
    """`pl.pallas_call`. Without a TPU it is interpreted, and compiled too if libtpu is here."""

    def call(*arrays: Array, interpret: bool | pltpu.InterpretParams = False) -> Array:
        parameters = pltpu.CompilerParams(vmem_limit_bytes=VMEM_BYTES)
        built = pl.pallas_call(body, compiler_params=parameters, interpret=interpret, **options)
        return built(*arrays)

    if ON_TPU or pallas_interpreter.is_plain():
        return call(*operands)
    tpu_compile.for_chips(call, *operands)
    return call(*operands, interpret=CHECKS)


def start_copy(source: Ref, row: Array, target: Ref, slot: Array, rows: Array, done: Ref) -> None:
    """Start a DMA of `source[row:row + rows]` to `target[slot:]`. `rows` must not be 0."""

    def move(offset: Array) -> None:
        target[slot + offset] = source[row + offset]

    if pallas_interpreter.is_plain():
        pl.loop(0, rows)(move)
    else:
        ends = source.at[pl.ds(row, rows)], target.at[pl.ds(slot, rows)]
        pltpu.make_async_copy(*ends, done).start()


def await_copies(like: Ref, rows: Array, done: Ref) -> None:
    """Wait for this many rows, from however many copies: a semaphore counts bytes."""
    if not pallas_interpreter.is_plain():  # in which a copy is done when it starts
        moved = like.at[pl.ds(0, rows)]
        pltpu.make_async_copy(moved, moved, done).wait()


def as_slots(kv_cache: Array) -> Array:
    """The cache as [slots, 2 kv_heads, lanes], so that the page size is a run-time value."""
    _, _, heads, lanes = kv_cache.shape
    return kv_cache.reshape(-1, heads, lanes)


def as_bits(x: Array) -> Array:
    """In the plain interpreter, integers: XLA would convert a whole fp8 array to copy one row."""
    return x.view(f"int{8 * x.dtype.itemsize}") if pallas_interpreter.is_plain() else x


def bucketed_rows(x: Array, least_elements: int) -> Array:
    return bucketed(x, least_elements // (x.shape[1] * x.shape[2]))


def widened(x: Array, lanes: int) -> Array:
    """x with zeros after its last axis, up to the cache's lanes."""
    return x.__array_namespace__().pad(x, [(0, 0)] * (x.ndim - 1) + [(0, lanes - x.shape[-1])])
