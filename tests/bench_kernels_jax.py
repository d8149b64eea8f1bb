"""JAX kernels for the tests of `oracle bench`."""

import functools

import jax

import oracle

WRITE = {"framework": "jax", "layout": "flat", "dtypes": ["float32"], "page_sizes": [4]}


@functools.partial(jax.jit, donate_argnums=0)
def scatter(cache, slots, rows):
    return cache.at[slots].set(rows)


@oracle.kernel("cache_write", **WRITE)
def traceable(key, value, k_cache, v_cache, slots):
    return lambda: (scatter(k_cache, slots, key), scatter(v_cache, slots, value))


@oracle.kernel("cache_write", **WRITE)
def untraceable(key, value, k_cache, v_cache, slots):
    assert int(slots.min()) >= 0
    return scatter(k_cache, slots, key), scatter(v_cache, slots, value)
