"""What `rms_norm` has beyond a plain norm: a residual, a gate, and groups of lanes."""

from __future__ import annotations

from functools import partial

from oracle.ops.explain.norms import Bound
from oracle.ops.fused_norm.bound import fused_bound
from oracle.ops.fused_norm.case import SCALARS, fused_values
from oracle.ops.fused_norm.explain import wrong_fused_norm
from oracle.ops.fused_norm.op import FusedNorm
from oracle.spec.definition import Definition

__all__ = ["SCALARS", "add_to"]


def add_to(rms_norm: Definition, plain_bound: Bound) -> None:
    rms_norm.extend(FusedNorm)
    rms_norm.prepare(fused_values)
    rms_norm.bound(fused_bound(plain_bound))
    rms_norm.explains(partial(wrong_fused_norm, plain_bound))
