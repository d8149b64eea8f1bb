"""Reads a caller's own cache write, for `oracle.verify`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from oracle.core.caller import match_results
from oracle.core.case import require
from oracle.core.compare import same_bits
from oracle.core.formats import bits
from oracle.core.op import Outputs, Result
from oracle.core.paged.forms import table_form
from oracle.core.paged.op import PagedOp
from oracle.core.paged.placement import Placement
from oracle.core.paged.pool import cache_names
from oracle.declare import dtype_name
from oracle.ops.cache_write.case import Write, WriteCase
from oracle.ops.cache_write.judge import STORED


def adopt(op: PagedOp, arguments: Mapping[str, Any], returned: Any) -> tuple[Write, Outputs]:
    """The caches among the arguments are copies from before the write."""
    arguments = table_form(arguments, 1)
    key, value = (op.given(arguments, name, 3).cpu() for name in ("key", "value"))
    slots = op.given(arguments, "slots", 1).long().cpu()
    require(key.shape == value.shape and len(key) == len(slots), "key, value and slots must match")
    old = {name: op.given(arguments, name) for name in cache_names(op.layout)}
    new = match_results(returned, [Result(n, tuple(x.shape), x.dtype) for n, x in old.items()], {})
    aliased = any(new[name].data_ptr() == old[name].data_ptr() for name in old)
    require(not aliased, "pass clones of the caches from before the write as arguments")
    undone = {name: tensor.clone() for name, tensor in new.items()}
    before, after = (op.adopt_cache([*x.values()], key.shape[2], arguments) for x in (old, undone))
    pages, page_size, kv_heads = before[0].shape[:3]
    require(kv_heads == key.shape[1], f"key has {key.shape[1]} heads, and the cache {kv_heads}")
    real = slots[slots >= 0]
    require((real < pages * page_size).all(), "a slot lies outside the cache")
    require(len(real.unique()) == len(real), "two tokens have the same slot")
    index, outputs = (real // page_size, real % page_size), {}
    for name, then, now in zip(STORED, before, after, strict=True):
        outputs[name] = bits(now)[index].cpu().view(now.dtype)
        bits(now)[index] = bits(then)[index]
    for name, tensor in undone.items():
        same_bits(name, tensor, old[name])
    case = WriteCase(
        dtype=dtype_name(key.dtype),
        cache_dtype=dtype_name(before[0].dtype),
        heads=(kv_heads, kv_heads),
        head_size=key.shape[2],
        page_size=page_size,
        query_lens=(len(real),),
        seq_lens=(len(real),),
        k_scale=float(arguments.get("k_scale", 1)),
        v_scale=float(arguments.get("v_scale", 1)),
    )
    placement = Placement(slots[None, :0], page_size, pages)
    return Write(case, key, value, slots, slots * 0, slots, placement, slots[:0], key[:0]), outputs
