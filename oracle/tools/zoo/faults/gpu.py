"""Faults of real CUDA and Triton kernels. They run only on a GPU."""

import functools

import torch

from oracle.tools.zoo import entry as kind
from oracle.tools.zoo.entry import Steps
from oracle.tools.zoo.on_gpu import (
    CUDA_DECODE,
    CUDA_NORM,
    SPLIT_NORM,
    TRITON_DECODE,
    TUNED_QK_NORM,
    edit,
)

UNWRITTEN = "uninitialised-memory"
CAPTURED = CUDA_NORM.but(promises=["graph_safe"])


@functools.cache
def _side_stream() -> torch.cuda.Stream:
    return torch.cuda.Stream()


def _forked(_: Steps) -> torch.cuda.Stream:
    _side_stream().wait_stream(torch.cuda.current_stream())
    return _side_stream()


def _joined(s: Steps) -> None:
    torch.cuda.current_stream().wait_stream(s.stream)


# fmt: off
CAPTURED.honest("cuda_norm")
CAPTURED.honest("cuda_norm_forks_and_joins", stream=_forked, launched=_joined)
CUDA_NORM.honest("cuda_norm_waits_for_the_card", launched=lambda s: torch.cuda.synchronize())
CUDA_NORM.honest("cuda_norm_masks_unwritten_memory", source=edit(
    "weight[i];", "weight[i] +\n(((volatile float*)out)[row * width + i] == 1 && eps < 0);"))
CUDA_DECODE.honest("cuda_decode")
SPLIT_NORM.honest("split_norm")
TUNED_QK_NORM.honest("tuned_qk_norm")
TRITON_DECODE.honest("triton_decode")

CUDA_NORM.fault("no_barrier_before_reuse", kind.RACE, "race",
    source=edit("__syncthreads();  // every thread has read it"))
CUDA_NORM.fault("no_barrier_before_the_sum", kind.RACE, f"race {UNWRITTEN}",
    source=edit("__syncthreads();  // every thread's part is there"))
CUDA_NORM.fault("warp_sum_in_lockstep", kind.RACE, "race", source=edit("__syncwarp();"))
CUDA_NORM.fault("warp_mask_too_narrow", kind.RACE, "divergent-barrier race",
    source=edit("__syncwarp();", "__syncwarp(__ballot_sync(~0u, thread < step));"))
CUDA_NORM.fault("barrier_in_a_branch", kind.RACE, "divergent-barrier race", source=edit(
    "__syncthreads();  // every thread has read it",
    "if (thread / 32 * 32 < width) __syncthreads();"))
CUDA_DECODE.fault("async_copy_not_awaited", kind.RACE, f"race {UNWRITTEN}",
    source=edit("    wait_for_copies();\n"))
CUDA_DECODE.fault("no_barrier_after_the_keys", kind.RACE, f"race {UNWRITTEN}",
    source=edit("__syncthreads();  // the keys are there", "__syncwarp();  //"))
SPLIT_NORM.fault("sum_without_an_atomic", kind.RACE, "race", source=edit(
    "tl.atomic_add(sums + row, ", "tl.store(sums + row, tl.load(sums + row) + "))

CUDA_NORM.fault("idle_threads_leave_shared_memory", kind.STALE, UNWRITTEN,
    source=edit("partial[thread] = ", "if (thread < width) partial[thread] = "))
CUDA_DECODE.fault("peak_of_stale_logits", kind.STALE, UNWRITTEN,
    source=edit("i < used; ++i) new_peak", "i < PAGE; ++i) new_peak"))
SPLIT_NORM.fault("sums_not_cleared", kind.STALE, UNWRITTEN, sums=lambda s: torch.empty_like(s.sums))

CUDA_DECODE.fault("next_page_fetched_early", kind.EDGE, "out-of-bounds-read", source=edit(
    "pages[first / PAGE];",
    "pages[first / PAGE], next = ((volatile int*)pages)[first / PAGE + 1];"))
SPLIT_NORM.fault("weight_loaded_without_a_mask", kind.EDGE, "out-of-bounds-read",
    source=edit("weight + lane, lane < width", "weight + lane"))
CUDA_NORM.fault("vector_loads_of_any_row", kind.ODD, "misaligned-access",
    source=edit("width % 4 == 0 ? width / 4 : 0", "width / 4"))
CUDA_NORM.fault("rows_on_the_second_axis", kind.OVERFLOW, "raises", grid=lambda s: (1, s.rows),
    source=edit("blockIdx.x; row < rows; row += gridDim.x", "blockIdx.y; row < rows; row += rows"))

CUDA_NORM.fault("launch_on_the_default_stream", kind.RACE, "other-stream",
    stream=lambda s: torch.cuda.default_stream())
CUDA_NORM.fault("stream_never_joined", kind.RACE, "other-stream", stream=_forked)
CUDA_NORM.fault("stream_never_forked", kind.RACE, "other-stream",
    stream=lambda s: _side_stream(), launched=_joined)
CAPTURED.fault("host_read_under_capture", kind.HISTORY, "not-graph-safe",
    launched=lambda s: s.weight[0].item())

TRITON_DECODE.fault("dot_in_tf32", kind.RANGE, "narrow-arithmetic",
    source=edit('tl.trans(k), input_precision="ieee"', "tl.trans(k)"))
TUNED_QK_NORM.fault("configuration_too_narrow", kind.ODD, "autotune-configuration",
    source=edit("(64, 128, 256)", "(64, 128, 32, 256)"))
TUNED_QK_NORM.fault("tuned_in_place", kind.HISTORY, "autotune-in-place",
    source=edit('restore_value=["x"],'))
