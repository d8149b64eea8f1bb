"""What the recorded calls of `top_k` have beyond those of any op."""

from __future__ import annotations

import math

from oracle.spec.recorded import RecordedDefinition, Slice


class RecordedTopK(RecordedDefinition[Slice], records=["top_k"]):
    infinities = (-math.inf, math.inf)
