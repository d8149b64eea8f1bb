"""The ops whose cases can take their values from a capture.

Each is the usual op under a mixin. A case with the probe "recorded" names a file of tensors and
the part of it that it uses, so the engine shrinks and explains it as it does any other.
"""

from __future__ import annotations

import dataclasses
import functools
from typing import Any

from oracle.core import registry
from oracle.declare import Kernel, UsageError
from oracle.traffic.recorded.attention import RecordedAttention, RecordedMla, RecordedWriteAttention
from oracle.traffic.recorded.op import Recorded
from oracle.traffic.recorded.rows import RecordedMerge, RecordedNorm, RecordedRms, RecordedRope
from oracle.traffic.recorded.write import RecordedWrite

MIXINS: dict[str, Any] = {
    "paged_attention": RecordedAttention,
    "partitioned_decode": RecordedAttention,
    "write_attention": RecordedWriteAttention,
    "mla_attention": RecordedMla,
    "cache_write": RecordedWrite,
    "qk_norm": RecordedNorm,
    "rms_norm": RecordedRms,
    "rope": RecordedRope,
    "merge_states": RecordedMerge,
}


@functools.cache
def find(name: str) -> type[Recorded]:
    if name not in MIXINS:
        raise UsageError(f"calls of {name} cannot be captured; those of {', '.join(MIXINS)} can")
    mixin, op = MIXINS[name], registry.find(name)
    bases = mixin.excerpt_type, op.case_type
    case = dataclasses.make_dataclass(bases[1].__name__, [], bases=bases, frozen=True, kw_only=True)
    return type(op.__name__, (mixin, op), {"case_type": case})


def bind(kernel: Kernel, device: str = "cpu") -> Recorded:
    op = find(kernel.op)(kernel, device)
    op.validate()
    return op
