"""Right CUDA and Triton kernels, and their launchers. A fault is an edit of a source."""

from __future__ import annotations

import functools
import hashlib
import importlib.util
import os
from collections.abc import Callable
from pathlib import Path
from types import ModuleType

import torch
from torch import Tensor

from oracle.runtimes.nvrtc import Kernel
from oracle.runtimes.releases import cache_folder
from oracle.tools.zoo.entry import Plain, Steps

_NORM_BLOCKS = 264  # a persistent grid: two blocks for each multiprocessor of an H100
_PART = 1024


def edit(old: str, new: str = "") -> Callable[[Steps], str]:
    """A hook for the step `source`."""

    def edited(s: Steps) -> str:
        if s.source.count(old) != 1:
            raise ValueError(f"the source has {old!r} {s.source.count(old)} times")
        return s.source.replace(old, new)

    return edited


def _read(s: Steps, name: str) -> Path:
    """The file after its edit. Compilers and reports need it on disk."""
    s.source = Path(__file__).with_name(name).read_text()
    return _written(name, s.source)


@functools.cache
def _written(name: str, source: str) -> Path:
    file = cache_folder() / "zoo" / hashlib.sha256(source.encode()).hexdigest()[:16] / name
    file.parent.mkdir(parents=True, exist_ok=True)
    (partial := file.with_suffix(f".{os.getpid()}")).write_text(source)
    return partial.replace(file)


@functools.cache
def _cuda(file: Path) -> Kernel:
    return Kernel(file, file.stem)


@functools.cache
def _triton(file: Path) -> ModuleType:
    spec = importlib.util.spec_from_file_location(file.stem, file)
    assert spec and spec.loader
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module


def cuda_norm(s: Steps) -> Tensor:
    norm, (s.rows, width), out = _cuda(_read(s, "rms_norm.cu")), s.x.shape, torch.empty_like(s.x)
    s.grid = min(s.rows, _NORM_BLOCKS)
    s.stream = torch.cuda.current_stream()
    with torch.cuda.stream(s.stream):
        norm(out, s.x, s.weight, s.rows, width, s.eps, grid=s.grid, block=256)
    s.launched = None
    return out


def cuda_decode(s: Steps) -> Tensor:
    decode, out = _cuda(_read(s, "decode.cu")), torch.empty_like(s.q)
    (seqs, q_heads, head_size), (_, page_size, kv_heads, _) = s.q.shape, s.k_cache.shape
    s.table_width = s.block_table.shape[1]
    decode(
        *(out, s.q, s.k_cache, s.v_cache, s.block_table, s.seq_lens, s.table_width, s.scale),
        grid=(seqs, q_heads),
        block=head_size,
        defines={"HEAD": head_size, "PAGE": page_size, "Q_HEADS": q_heads, "KV_HEADS": kv_heads},
    )
    return out


def split_norm(s: Steps) -> Tensor:
    kernels, (rows, width), out = _triton(_read(s, "kernels.py")), s.x.shape, torch.empty_like(s.x)
    s.sums = torch.zeros(rows, device=s.x.device)
    grid = rows, -(-width // _PART)
    kernels.add_squares[grid](s.sums, s.x, width, _PART)
    kernels.scale[grid](out, s.sums, s.x, s.weight, width, s.eps, _PART)
    return out


def tuned_qk_norm(s: Steps) -> None:
    kernels = _triton(_read(s, "kernels.py"))
    for x, weight in ((s.q, s.q_weight), (s.k, s.k_weight)):
        kernels.norm_in_place[(x.shape[0] * x.shape[1],)](x, weight, x.shape[2], s.eps)


def triton_decode(s: Steps) -> Tensor:
    kernels, out = _triton(_read(s, "kernels.py")), torch.empty_like(s.q)
    (seqs, q_heads, head_size), (_, page_size, kv_heads, _) = s.q.shape, s.k_cache.shape
    kernels.decode[seqs, kv_heads](
        *(out, s.q, s.k_cache, s.v_cache, s.block_table, s.seq_lens, s.block_table.shape[1]),
        *(s.scale, kv_heads, q_heads // kv_heads, page_size, head_size),
    )
    return out


_PLAIN = ["dense_inputs", "small_tensors"]
_ON_GPU = {"device": "cuda", "dtypes": ["float32"], "assumes": _PLAIN}
_HEADS = {"heads": [(4, 2)], "head_sizes": [64]}
_PAGED = {**_ON_GPU, **_HEADS, "page_sizes": [16], "assumes": [*_PLAIN, "small_pool"]}
_DECODE = "q k_cache v_cache block_table seq_lens scale"

CUDA_NORM = Plain("rms_norm", cuda_norm, "x weight eps", options=_ON_GPU)
CUDA_DECODE = Plain("paged_attention", cuda_decode, _DECODE, options=_PAGED)
SPLIT_NORM = Plain("rms_norm", split_norm, "x weight eps", options=_ON_GPU)
TUNED_QK_NORM = Plain("qk_norm", tuned_qk_norm, "q k q_weight k_weight eps", {}, _ON_GPU | _HEADS)
TRITON_DECODE = Plain("paged_attention", triton_decode, _DECODE, options=_PAGED)
