"""Which arguments are strided views, and how: by name, with the dense ones left out."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from random import Random
from typing import NamedTuple

from oracle.core.buffer import FAR, VIEWS, view_strides
from oracle.core.sizes import chance
from oracle.declare import Kernel

Views = dict[str, str]
TOKEN_VIEWS = ("fused", "fused", "spaced", "padded", "permuted")
ROW_VIEWS = ("fused", "spaced")  # the only ones of a matrix
UNALIGNED = ("shifted", "staggered")
_PAIRS = (
    *(("k_cache", "v_cache"), ("key", "value"), ("k", "v")),
    *(("k_scale_cache", "v_scale_cache"), ("k_block_scales", "v_block_scales")),
)


class Activation(NamedTuple):
    """A tensor that grows with the batch, and that an engine may let pass 2^31 elements."""

    shape: tuple[int, ...]
    contiguous: bool = False  # the kernel is promised that, as for an output
    blocks: bool = False  # its first axis counts a few large blocks, such as experts

    def last_row(self, view: str) -> int:
        """The element at which that begins."""
        return (self.shape[0] - 1) * view_strides(self.shape, view)[0]


def in_pairs(names: Sequence[str]) -> list[list[str]]:
    """K and V together, since a kernel may assume that they lie alike, and the others alone."""
    pairs = [[k, v] for k, v in _PAIRS if k in names and v in names]
    return [[name] for name in names if not any(name in pair for pair in pairs)] + pairs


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


def hazards(
    views: Views, kernel: Kernel, activations: Mapping[str, Activation]
) -> Iterator[tuple[str, str, Views, str]]:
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
        name, both, dense = group[0], " and ".join(group), _with_view(views, group, None)
        view, rows = views[name], activations.get(name)
        if view in UNALIGNED:
            phrase = f"rows of {both} that start off a 16-byte boundary"
            yield f"unaligned_{name}", phrase, dense, "aligned_rows"
        if view in FAR:
            last = rows.last_row(view) if rows else 0
            where = f"past element 2^{last.bit_length() - 1}" if last >= 2**31 else "far apart"
            gaps = _with_view(views, group, "spaced") if rows and not rows.contiguous else dense
            yield f"far_{name}", f"rows of {both} that lie {where}", gaps, "small_tensors"
        # Other kernels get one hazard for one view, so that a finding names the right one.
        special = view in (*FAR, *UNALIGNED)
        if not special or (view != "shifted" and "dense_inputs" in kernel.options.assumes):
            yield f"strided_{name}", f"strided {both} (here {VIEWS[view]})", dense, "dense_inputs"


def _with_view(views: Views, names: Sequence[str], view: str | None) -> Views:
    rest = {name: each for name, each in views.items() if name not in names}
    return rest | dict.fromkeys(names, view) if view else rest
