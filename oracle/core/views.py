"""Which arguments are strided views, and how: by name, with the dense ones left out."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from random import Random

from oracle.core.buffer import VIEWS
from oracle.core.sizes import chance
from oracle.declare import Kernel

Views = dict[str, str]
TOKEN_VIEWS = ("fused", "fused", "spaced", "padded", "permuted")
ROW_VIEWS = ("fused", "spaced")  # the only ones of a matrix
_PAIRS = (
    *(("k_cache", "v_cache"), ("key", "value"), ("k", "v")),
    *(("k_scale_cache", "v_scale_cache"), ("k_block_scales", "v_block_scales")),
)


def draw(rng: Random, kernel: Kernel, choices: Mapping[str, Sequence[str]]) -> Views:
    """Strides for some of the arguments that the kernel names. K and V often agree."""
    if not chance(rng, 0.55):
        return {}
    named = {name: views for name, views in choices.items() if kernel.names(name)}
    views = {name: rng.choice(each) for name, each in named.items() if chance(rng, 0.5)}
    for k, v in _PAIRS:
        if k in named and v in named and chance(rng, 0.5):
            views = _with_view(views, [v], views.get(k))
    return views


def hazards(views: Views, kernel: Kernel) -> Iterator[tuple[str, str, Views, str]]:
    """Each hazard's name and phrase, the views without it, and its waiver."""
    if "packed_heads" in kernel.options.assumes:  # for other kernels it is one more kind of stride
        for name, view in views.items():
            if view in ("padded", "permuted") and not name.endswith(("_cache", "_scales")):
                phrase = f"gaps between the heads of {name}"
                yield f"head_gaps_{name}", phrase, views | {name: "fused"}, "packed_heads"
    groups = [[name] for name in views]
    for k, v in _PAIRS:
        if kernel.names(k) and kernel.names(v) and views.get(k) != views.get(v):
            even = _with_view(views, [k, v], views.get(k) or views.get(v))
            yield f"uneven_{k}_{v}", f"different strides for {k} and {v}", even, "same_kv_strides"
        elif k in views and v in views:
            groups = [[k, v], *(group for group in groups if group not in ([k], [v]))]
    for group in groups:
        phrase = f"{' and '.join(group)} given as {VIEWS[views[group[0]]]}"
        yield f"strided_{group[0]}", phrase, _with_view(views, group, None), "dense_inputs"


def _with_view(views: Views, names: Sequence[str], view: str | None) -> Views:
    rest = {name: each for name, each in views.items() if name not in names}
    return rest | dict.fromkeys(names, view) if view else rest
