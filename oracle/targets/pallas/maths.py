"""The arithmetic on tiles that the TPU's and the GPU's kernels share."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

CACHE_DTYPES = ("auto", "float8_e4m3fn", "float8_e5m2", "int8")
NO_WINDOW = 2**30
L2_EPS = 1e-6


class Softmax(NamedTuple):
    """Attention over the keys so far, in float32: sum exp(z - peak) v, max z, sum exp(z - peak)."""

    total: Array  # [..., rows, lanes]
    peak: Array  # [..., rows, 1]
    mass: Array  # [..., rows, 1]

    @classmethod
    def empty(cls, shape: tuple[int, ...]) -> "Softmax":
        column = jnp.zeros((*shape[:-1], 1), jnp.float32)
        return cls(jnp.zeros(shape, jnp.float32), column - jnp.inf, column)

    def absorb(self, logits: Array, v: Array) -> "Softmax":
        """Add a tile of keys. Hidden ones have logits of -inf, and finite values."""
        peak = jnp.maximum(self.peak, logits.max(-1, keepdims=True))
        shift = finite(peak)
        weights, kept = jnp.exp(logits - shift), jnp.exp(self.peak - shift)
        total = kept * self.total + product(weights.astype(v.dtype), v, -2)
        return Softmax(total, peak, kept * self.mass + weights.sum(-1, keepdims=True))

    def output(self, v_scale: Array) -> Array:
        """A row that saw no key gives 0."""
        return self.total * (v_scale / jnp.where(self.mass > 0, self.mass, 1))


def finite(peak: Array) -> Array:
    """What to subtract from logits: their peak, unless all of them are -inf."""
    return jnp.where(peak > -jnp.inf, peak, 0)


def product(a: Array, b: Array, b_axis: int) -> Array:
    """a's rows times this axis of b, summed in float32. float32 operands are not rounded."""
    precision = lax.Precision.HIGHEST if a.dtype == jnp.float32 else None
    summed, batch = ((a.ndim - 1,), (b.ndim + b_axis,)), tuple(range(a.ndim - 2))
    return lax.dot_general(a, b, (summed, (batch, batch)), precision, jnp.float32)


def stored(x: Array, scale: Array, dtype: jnp.dtype) -> Array:
    """x as a cache of this dtype holds it. In 8 bits: the code nearest to x / scale, saturating."""
    if dtype.itemsize > 1:
        return x.astype(dtype)
    x = x.astype(jnp.float32) / scale
    whole = jnp.issubdtype(dtype, jnp.integer)
    limits = jnp.iinfo(dtype) if whole else jnp.finfo(dtype)
    least, most = float(limits.min), float(limits.max)
    x = jnp.where(x < least, least, jnp.where(x > most, most, x))  # a GPU's clip would drop NaN
    return (jnp.floor(x + 0.5) if whole else x).astype(dtype)


def normalised(x: Array, weight: Array, eps: Array, size: int) -> Array:
    """x / sqrt(mean(x^2) + eps) * weight, rounded once. Lanes from `size` on must be 0."""
    wide = x.astype(jnp.float32)
    inverse_rms = lax.rsqrt((wide * wide).sum(1, keepdims=True) / size + eps)
    return (wide * inverse_rms * weight.astype(jnp.float32)).astype(x.dtype)


def unit(x: Array) -> Array:
    """Each row of x at length 1, in float32."""
    wide = x.astype(jnp.float32)
    return wide * lax.rsqrt((wide * wide).sum(-1, keepdims=True) + L2_EPS)


def delta_step(
    state: Array, q: Array, k: Array, v: Array, beta: Array, log_decay: Array
) -> tuple[Array, Array]:
    """S = exp(log_decay) S;  S = S + beta (v - S k) k^T.  Returns S q and S, in float32.

    S is [..., rows, lanes]. q and k are rows, and v and S q are columns.
    """
    state, q, k, v, beta = (x.astype(jnp.float32) for x in (state, q, k, v, beta))
    state *= jnp.exp(log_decay)
    state += beta * (v - (state * k).sum(-1, keepdims=True)) * k
    return (state * q).sum(-1, keepdims=True), state
