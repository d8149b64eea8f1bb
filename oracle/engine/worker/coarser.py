"""A kernel as if it had declared narrower arithmetic."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import replace

from oracle.core.formats import FORMATS, Precision
from oracle.declare import DTYPES, Kernel


def coarser_kernels(kernel: Kernel, dtype: str) -> Iterator[Kernel]:
    """Each with one stage of `numerics` rounded more coarsely, from the least change on."""
    if dtype not in DTYPES:
        return
    declared = Precision.of(dtype, kernel.options.numerics)
    formats = ("tf32", "float16", "bfloat16") if dtype == "float32" else (dtype,)
    for name, stage in itertools.product(formats, ("operands", "weights", "sums")):
        coarser = FORMATS[name].unit > getattr(declared, stage).unit
        if coarser and (name != "tf32" or stage == "operands"):
            numerics = {**kernel.options.numerics, stage: name}
            yield replace(kernel, options=replace(kernel.options, numerics=numerics))
