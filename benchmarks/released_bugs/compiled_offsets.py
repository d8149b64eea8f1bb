"""Shows how wide vLLM 0.10.2's page offsets are once compiled for an H100. It needs no GPU."""

import importlib
import re
import sys
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from oracle.runtimes import releases


def compiled_kernels(queries: int) -> list:
    """What the release's own launcher compiles for one sequence with this many queries."""
    releases.request("vllm", "0.10.2")
    vllm, kernels, launch = importlib.import_module("oracle.targets.vllm"), [], JITFunction.run

    def compile_only(kernel, *args, **kwargs):
        kernels.append(launch(kernel, *args, **kwargs | {"warmup": True}))

    q, cache, one = (
        torch.zeros(queries, 2, 64).half(),
        torch.zeros(4, 16, 2, 64).half(),
        torch.ones(()),
    )
    table, lengths, starts = (torch.tensor(x).int() for x in ([[0, 1]], [20], [0, queries]))
    with mock.patch.object(JITFunction, "run", compile_only):
        vllm.paged_attention(
            *(q, cache, cache, table, lengths, starts, q, None, 20, queries, 1.0, True),
            *(None, None, None, None, one, one),
        )
    return kernels


def main() -> int:
    driver = mock.Mock(get_current_device=lambda: 0, get_current_stream=lambda device: 0)
    driver.get_current_target = lambda: GPUTarget("cuda", 90, 32)
    triton.runtime.driver.set_active(driver)
    widths = set()
    for kernel in compiled_kernels(4) + compiled_kernels(1):
        for line in re.findall(
            r"%\S+ = arith\.muli .*%stride_[kv]_cache_0 : i\d+", kernel.asm["ttir"]
        ):
            print(f"{kernel.name}: {line}")
            widths.add(line.rpartition(" ")[2])
    print(f"A page's id is multiplied by its stride in: {', '.join(sorted(widths))}")
    return widths != {"i64"}


if __name__ == "__main__":
    sys.exit(main())
