"""vLLM's TPU attention layer: torch_xla tensors, and our Pallas kernels through `call_jax`."""

import contextlib
import importlib.util
import os
from collections.abc import Callable

import torch
from torch import Tensor

from oracle.declare import Unsupported, UsageError, kernel
from oracle.runtimes import pallas_interpreter
from oracle.runtimes.frameworks import has_tpu

if importlib.util.find_spec("torch_xla") is None:
    raise UsageError(
        "torch_xla is not installed, and needs an environment of its own. In a checkout, run:"
        ' oracle check --target xla --python "$(ci/xla-env.sh ~/xla-env)"'
    )

ON_TPU = has_tpu()
# Each case is a new program, and is run once: compile it quickly, and do not keep many.
_ON_THE_CPU = {
    "PJRT_DEVICE": "CPU",
    "TPU_SKIP_MDS_QUERY": "1",
    "XLA_COMPILATION_CACHE_SIZE": "32",
    "XLA_FLAGS": "--xla_backend_optimization_level=0 --xla_cpu_use_fusion_emitters=false",
}
if not ON_TPU:
    os.environ.update(_ON_THE_CPU | dict(os.environ))

import torch_xla  # noqa: E402
from torch_xla._internal.jax_workarounds import maybe_get_torchax  # noqa: E402
from torch_xla.core.xla_builder import call_jax  # noqa: E402

# This also claims the TPU for torch_xla, before JAX can.
if maybe_get_torchax() is None:
    raise UsageError("call_jax needs JAX and flax. Make the environment with ci/xla-env.sh")

from oracle.targets.pallas.maths import CACHE_DTYPES  # noqa: E402
from oracle.targets.pallas.tpu import tpu_attention, tpu_cache_write  # noqa: E402

VERSION = torch_xla.__version__
MAX_COPIED_BYTES = 32 * 2**20


@kernel(
    "write_attention",
    device="tpu" if ON_TPU else "cpu",
    dtypes=("bfloat16", "float32"),
    cache_dtypes=CACHE_DTYPES,
    layout="tpu",
)
def attention_layer(
    q: Tensor,
    key: Tensor,
    value: Tensor,
    kv_cache: Tensor,
    slots: Tensor,
    block_table: Tensor,
    seq_lens: Tensor,
    query_start: Tensor,
    num_seqs_tensor: Tensor,
    *,
    scale: float,
    window: int | None = None,
    softcap: float | None = None,
    k_scale: float = 1.0,
    v_scale: float = 1.0,
) -> tuple[Tensor, Tensor]:
    """One step: slice the slots on the host, then write and attend in one XLA graph."""
    if kv_cache.is_cpu and kv_cache.nbytes > MAX_COPIED_BYTES:
        raise Unsupported("torch_xla's CPU runtime copies the whole pool, and it is over 32 MiB")
    scales = {"k_scale": k_scale, "v_scale": v_scale}
    slices = _slices(slots.cpu(), kv_cache.shape[1])
    cache = _pallas(tpu_cache_write, key, value, kv_cache, *slices, **scales)
    batch = block_table, seq_lens, query_start, num_seqs_tensor
    out = _pallas(
        tpu_attention, q, cache, *batch, scale=scale, window=window, softcap=softcap, **scales
    )
    torch_xla.sync()
    return out.to(q.device), cache.to(kv_cache.device)


def _slices(slots: Tensor, page_size: int) -> tuple[Tensor, Tensor]:
    """int32 [3, n] with the slot, row and length of each run within a page, and their count."""
    slots = slots[slots >= 0]  # the padding rows come last
    begins = (slots % page_size == 0) | (slots.diff(prepend=slots[:1]) != 1)
    rows = begins.nonzero()[:, 0]
    slices = torch.stack([slots[rows], rows, rows.diff(append=torch.tensor([len(slots)]))])
    padded = torch.nn.functional.pad(slices, (0, 1))  # never empty
    return padded.int(), torch.tensor([len(rows)], dtype=torch.int32)


def _pallas(function: Callable[..., object], *tensors: Tensor, **scalars: object) -> Tensor:
    with contextlib.nullcontext() if ON_TPU else pallas_interpreter.plain():
        return call_jax(function, tuple(x.to("xla") for x in tensors), scalars)
