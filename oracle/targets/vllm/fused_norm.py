"""vLLM's norms with a gate or a residual."""

import functools

from torch import Tensor

from oracle.targets.vllm.common import DTYPES, FLA, HALVES, LAYERS, MODELS, kernel, launcher


def fits_one_program(dtype: str, width: int, group_size: int | None) -> bool:
    """The launchers refuse a group of over 64 KiB."""
    return (group_size or width) * (4 if dtype == "float32" else 2) <= 65536


if gated := launcher("rms_norm_gated", f"{LAYERS}.mamba.ops.layernorm_gated"):

    @kernel("rms_norm", dtypes=DTYPES, supports=fits_one_program)
    def gated_norm(
        x: Tensor, weight: Tensor, eps: float,
        gate: Tensor | None, gate_first: bool, group_size: int | None,
    ) -> Tensor:  # fmt: skip
        """The norm of Mamba-2's layers."""
        return gated(x, weight, None, gate, eps, group_size, norm_before_gate=not gate_first)


if added := launcher("add_rmsnorm", "vllm.models.inkling.nvidia.ops.norm"):

    @kernel("rms_norm", dtypes=DTYPES, supports=fits_one_program)
    def add_rms_norm(
        x: Tensor, weight: Tensor, eps: float, residual: Tensor
    ) -> tuple[Tensor, Tensor]:
        """It rounds the sum before the norm, and returns both."""
        return added(residual, x, weight, eps)


# The launchers take many arguments, so they are not set one to a line.
# fmt: off
head_norm = functools.partial(kernel, "rms_norm", dtypes=HALVES, head_sizes=[128, 192])

if guarded := launcher("rmsnorm_fn", f"{FLA}.layernorm_guard", since="activation"):

    @kernel("rms_norm", dtypes=DTYPES, supports=fits_one_program, assumes=["no_empty_sequences"])
    def delta_norm(
        x: Tensor, weight: Tensor, eps: float, gate: Tensor | None, activation: str,
        gate_first: bool, group_size: int | None,
    ) -> Tensor:
        return guarded(x, weight, None, gate, eps, group_size, not gate_first, activation)


if kda_gated := launcher("rms_norm_gated", f"{FLA}.fused_norm_gate"):

    @head_norm(supports=lambda gate: gate)
    def kda_norm(x: Tensor, weight: Tensor, eps: float, gate: Tensor, activation: str) -> Tensor:
        """It writes its result over a contiguous x."""
        return kda_gated(x.clone(), gate, weight, None, activation, eps=eps)


if qwen_gated := launcher(
    "fused_gdn_gated_rms_norm", f"{MODELS}.qwen3_5.common.fused_gdn_gated_norm",
):

    @head_norm(supports=lambda gate: gate)
    def qwen_norm(
        x: Tensor, weight: Tensor, eps: float, gate: Tensor, activation: str, gate_first: bool,
        out: Tensor,
    ) -> None:
        qwen_gated(x, gate, weight, out, eps, 1, x.shape[1], not gate_first, activation)
