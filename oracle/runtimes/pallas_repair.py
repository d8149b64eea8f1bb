"""Teach JAX's TPU interpreter `ref.reshape`, `ref.bitcast` and masked stores.

The stock interpreter raises on the first two and rejects valid masked stores, so it cannot run
the ragged attention kernels. Only those accesses are taken over: each is worked out as a set of
bytes, and handed back to the stock interpreter as boxes that cover just the elements touched. Its
checks for races therefore stay exact.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, SupportsInt

import jax
import numpy as np
from jax import numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from oracle.declare import UsageError

if TYPE_CHECKING:
    from jax._src.pallas.mosaic.interpret.shared_memory import Buffer
    from jax._src.state.indexing import NDIndexer
    from jax._src.state.types import Transform

__all__ = ["JAX_TESTED", "apply"]

JAX_TESTED = ("0.10.2", "0.11.2", "0.12.1")

Box = tuple[slice, ...]


@functools.cache
def apply() -> None:
    """Repair this process's interpreter and test the repair. On a TPU, do nothing."""
    if jax.default_backend() == "tpu":
        return
    try:
        _install()
        _self_test()
    except Exception as error:
        raise UsageError(
            f"the TPU interpreter of JAX {jax.__version__} could not be repaired"
            f" ({type(error).__name__}: {error}). The kernel is not at fault. Run on a TPU, or"
            f" install a tested version ({', '.join(JAX_TESTED)})"
        ) from error


class Access:
    """The bytes of one buffer that a transformed ref stands for."""

    def __init__(
        self,
        shape: Sequence[int],
        dtype: np.dtype,
        transforms: Sequence[Transform],
        mask: np.ndarray | None = None,
    ) -> None:
        self.shape, self.stored, self.dtype = tuple(shape), dtype, dtype
        addresses = _addresses(math.prod(shape) * dtype.itemsize).reshape(*shape, dtype.itemsize)
        for transform in transforms:
            if hasattr(transform, "indices"):
                addresses = addresses[tuple(map(_index, transform.indices, addresses.shape))]
            elif hasattr(transform, "dtype"):
                self.dtype = np.dtype(transform.dtype)
                addresses = _repacked(addresses, self.dtype.itemsize)
            else:
                addresses = addresses.reshape(*transform.shape, addresses.shape[-1])
        self.addresses = addresses if mask is None else addresses[mask]

    def read(self, get: Callable[[Box], np.ndarray]) -> np.ndarray:
        image = np.empty(self.shape, self.stored)
        for box in self._boxes:
            image[box] = get(box)
        values = _bytes(_bytes(image)[self.addresses]).view(self.dtype)
        return values.reshape(self.addresses.shape[:-1])

    def write(
        self, value: np.ndarray, old: np.ndarray, store: Callable[[Box, np.ndarray], object]
    ) -> None:
        """`old` is the buffer, of which an element keeps the bytes that are not written."""
        image = np.empty(self.shape, self.stored)
        for box in self._boxes:
            image[box] = old[box]
        _bytes(image)[self.addresses] = _bytes(value).reshape(self.addresses.shape)
        for box in self._boxes:
            store(box, image[box])

    @functools.cached_property
    def _boxes(self) -> list[Box]:
        touched = np.zeros(self.shape, bool)
        itemsize = self.stored.itemsize
        touched.reshape(-1)[self.addresses[..., ::itemsize] // itemsize] = True
        return list(boxes(touched))


def boxes(touched: np.ndarray) -> Iterator[Box]:
    """Disjoint boxes that cover exactly the true elements."""
    if touched.all():
        yield tuple(slice(0, size) for size in touched.shape)
    elif touched.any():
        rows = touched.reshape(len(touched), -1)
        edges = [0, *np.flatnonzero((rows[1:] != rows[:-1]).any(1)) + 1, len(rows)]
        for start, stop in itertools.pairwise(map(int, edges)):
            yield from ((slice(start, stop), *rest) for rest in boxes(touched[start]))


@functools.lru_cache(maxsize=16)
def _addresses(count: int) -> np.ndarray:
    return np.arange(count)


def _bytes(array: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


def _index(index: pl.Slice | jax.Array, size: int) -> int | slice:
    """A NumPy index. NumPy would clip or wrap one that is out of bounds, so it is refused here."""
    is_slice = hasattr(index, "stride")
    start, count, step = (index.start, index.size, index.stride) if is_slice else (index, 1, 1)
    start, count = int(start), int(count)
    last = start + (count - 1) * step
    if count < 0 or (count and not 0 <= start <= last < size):
        raise IndexError(f"{start}..{last} on an axis of {size}.")
    return start if not is_slice else slice(start, last + 1, step) if count else slice(0, 0)


def _repacked(addresses: np.ndarray, itemsize: int) -> np.ndarray:
    """A bitcast: a TPU packs neighbouring rows into one word, and not neighbouring lanes."""
    *outer, rows, lanes, old = addresses.shape
    if itemsize > old:
        parts = addresses.reshape(*outer, rows * old // itemsize, itemsize // old, lanes, old)
    else:
        parts = addresses.reshape(*outer, rows, lanes, old // itemsize, itemsize)
    return parts.swapaxes(-3, -2).reshape(*outer, rows * old // itemsize, lanes, itemsize)


@functools.cache
def _install() -> None:
    """Wrap the interpreter's three callbacks that touch memory. `ref` names a buffer."""
    from jax._src.pallas.mosaic.interpret import interpret_pallas_call as interpreter

    stock_get, stock_store, stock_swap = (
        getattr(interpreter, name).__wrapped__ for name in ("get", "store", "swap")
    )

    def buffer(
        device: SupportsInt, core: SupportsInt, space: SupportsInt, number: SupportsInt
    ) -> Buffer:
        space = interpreter.TPU_MEMORY_SPACE_NAMES[int(space)]
        core = interpreter._local_core_id_or_zero_if_hbm(int(core), space)
        return interpreter._get_shared_memory().mem[space, int(number), int(device), core]

    def access(
        kind: str,
        ref: Sequence[jax.Array],
        transforms: Sequence[Transform],
        mask: np.ndarray | None = None,
    ) -> Access:
        try:
            return Access(buffer(*ref).logical_shape, buffer(*ref).dtype, transforms, mask)
        except IndexError as error:
            raise IndexError(f"Out-of-bounds {kind} of {error}") from None

    def write(ref: Sequence[jax.Array], place: Access, value: jax.Array, **context: object) -> None:
        def store_box(box: Box, part: np.ndarray) -> None:
            stock_store(None, *ref, _indexer(box), part, **context)

        place.write(np.asarray(value), buffer(*ref).content, store_box)

    def get(token: object, *arguments: jax.Array, **context: object) -> object:
        *ref, transforms = arguments[:5]
        if _are_plain(transforms):
            return stock_get(token, *arguments, **context)
        place = access("read", ref, transforms)
        return token, place.read(lambda box: stock_get(None, *ref, _indexer(box), **context)[1])

    def store(token: object, *arguments: jax.Array, **context: object) -> object:
        *ref, transforms, value = arguments[:6]
        if _are_plain(transforms):
            return stock_store(token, *arguments, **context)
        write(ref, access("write", ref, transforms), value, **context)
        return token

    def swap(token: object, *arguments: jax.Array, **context: object) -> object:
        *ref, transforms, value, mask = arguments
        if _are_plain(transforms) and mask is None:
            return stock_swap(token, *arguments, **context)
        result = np.array(value)
        mask = np.ones(result.shape, bool) if mask is None else np.asarray(mask)
        place, new = access("write", ref, transforms, mask), result[mask]
        result[mask] = place.read(buffer(*ref).content.__getitem__)
        write(ref, place, new, **context)
        return token, result

    for callback in (get, store, swap):
        setattr(interpreter, callback.__name__, interpreter.fail_on_exception(callback))


def _are_plain(transforms: Sequence[Transform]) -> bool:
    return all(hasattr(each, "indices") for each in transforms)


def _indexer(box: Box) -> tuple[NDIndexer]:
    from jax._src.state.indexing import NDIndexer

    indices = tuple(pl.ds(each.start, each.stop - each.start) for each in box)
    return (NDIndexer(indices, tuple(each.stop for each in box), ()),)


def _self_test() -> None:
    """Each repaired access must agree with the same operation on values."""

    def body(x: jax.Ref, words: jax.Ref, copied: jax.Ref) -> None:
        words[...] = pltpu.bitcast(x[0, :4], jnp.uint32)
        words[1:] = x.bitcast(jnp.uint32).reshape(8, 4)[pl.ds(5, 1)]
        pltpu.sync_copy(x.reshape(16, 4).at[pl.ds(6, 8)], copied.reshape(8, 4))
        pltpu.store(copied, -copied[...], mask=jax.lax.broadcasted_iota(int, copied.shape, 0) == 3)

    x = np.arange(64, dtype=np.int16).reshape(2, 8, 4)
    shapes = [jax.ShapeDtypeStruct((2, 4), np.uint32), jax.ShapeDtypeStruct((4, 2, 4), np.int16)]
    words, copied = pl.pallas_call(body, shapes, interpret=pltpu.InterpretParams())(x)
    rows = x.reshape(16, 4).astype(np.uint32)
    np.testing.assert_array_equal(words, rows[[0, 10]] | rows[[1, 11]] << 16)
    signs = np.array([1, 1, 1, -1])[:, None, None]
    np.testing.assert_array_equal(copied, signs * x.reshape(8, 2, 4)[3:7])
