"""A failure of a chunked kernel that turns on tokens which do not decay."""

from __future__ import annotations

from oracle.core.explain import Diagnosis
from oracle.core.op import Explanation
from oracle.ops.state.running import LONGEST_CHUNK, window_sums

_SEEN = 2.0**-18  # of a float32 running sum: a step that shows in it, in any order of adding


def no_decay(diagnosis: Diagnosis) -> Explanation | None:
    """The call is right once every token decays by a few last bits of the running sum."""
    log_decay = diagnosis.inputs.tensors.get("log_decay")
    if log_decay is None or not diagnosis.first:
        return None
    most = -_SEEN * window_sums(log_decay.double().nan_to_num(0, 0, 0).abs(), LONGEST_CHUNK)
    head = diagnosis.violation.evidence["index"][1]
    if not (log_decay > most)[:, head].any():
        return None
    call = diagnosis.call(diagnosis.inputs.having(log_decay=log_decay.minimum(most.float())))
    if not call or call.wrong:
        return None
    headline = "It is wrong where a token does not decay, after tokens that do."
    detail = (
        "It is right once each token decays by a few last bits of the running sum. A parallel"
        " cumsum may rise at such a token, so a difference of two sums cannot serve as a mask."
    )
    return Explanation("no-decay", headline, (detail,))
