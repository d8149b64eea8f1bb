"""vLLM's norms with a gate or a residual."""

from torch import Tensor

from oracle.declare import kernel
from oracle.targets.vllm.common import DTYPES, LAYERS, launcher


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
