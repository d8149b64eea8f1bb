"""What lmdeploy's kernel files import from the rest of lmdeploy."""

import enum
import logging

import triton

from oracle.runtimes.releases import Stubs
from oracle.runtimes.stand_ins import gpu

__all__ = ["STUBS"]


class QuantPolicy(enum.IntEnum):
    """The values of the option --quant-policy."""

    NONE = 0
    INT4 = 4
    INT8 = 8
    FP8 = 16
    FP8_E5M2 = 17
    TURBO_QUANT = 42


def _properties(device: int | None = None) -> dict[str, object]:
    """The limits on warps and blocks are those of data-centre chips."""
    return {
        "multi_processor_count": gpu().multiprocessors,
        "compute_capability": gpu().capability,
        "warps_per_sm": 64,
        "blocks_per_sm": 32,
    }


_NO_GPU: Stubs = {
    "lmdeploy.pytorch.kernels.cuda.utils": {
        "get_device_props": _properties,
        "is_cuda": lambda: False,
    }
}
STUBS: Stubs = {
    "lmdeploy.messages": {"QuantPolicy": QuantPolicy},
    "lmdeploy.utils": {"get_logger": logging.getLogger},
    **(_NO_GPU if triton.knobs.runtime.interpret else {}),
}
