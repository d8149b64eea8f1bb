"""Select the k largest scores of each row, in one pass over most rows."""

from __future__ import annotations

from torch import Tensor

from oracle.declare import DTYPES, UsageError, dtype_name, kernel
from oracle.runtimes.nvrtc import Kernel
from oracle.targets.cuda.common import PROMISES, SOURCES, expect, multiprocessors

SELECT = Kernel(SOURCES / "top_k.cu", "top_k")
LISTED = 16384  # the most candidates of a row that are kept in shared memory


@kernel("top_k", dtypes=DTYPES, ties="first", promises=[*PROMISES, "batch_invariant"])
def top_k(
    scores: Tensor, lengths: Tensor, k: int, row_starts: Tensor | None = None, *, out: Tensor
) -> None:
    """Fill each row of `out` with its picks, in the order of their indices, and then -1."""
    if k < 1:
        raise UsageError(f"k must be at least 1, not {k}")
    expect("scores", scores, (None, None), DTYPES)
    rows = len(scores)
    expect("lengths", lengths, [rows], ["int32"])
    expect("row_starts", row_starts, [rows], ["int32"])
    expect("out", out, (rows, k), ["int32"])
    # Two small blocks share a multiprocessor, so one reads while the other selects.
    threads = 1024 if rows <= multiprocessors(scores) else 512
    SELECT(
        *(scores, scores.stride(0), lengths, row_starts, out, out.stride(0), k),
        grid=rows,
        block=threads,
        shared=4 * LISTED,
        defines={"DTYPE": dtype_name(scores.dtype), "THREADS": threads, "LISTED": LISTED},
        early=True,
    )
