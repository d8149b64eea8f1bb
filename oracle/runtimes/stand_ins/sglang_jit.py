"""Builds SGLang's CUDA kernels with nvcc, under the flags that SGLang's own builder gives them."""

import hashlib
import importlib
import importlib.util
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from oracle.declare import Unsupported
from oracle.runtimes.releases import cache_folder
from oracle.runtimes.stand_ins import gpu

__all__ = ["clusters", "load_jit", "make_cpp_args"]

_TYPES = {torch.float32: "fp32_t", torch.float16: "fp16_t", torch.bfloat16: "bf16_t"}
_HEADERS = ("container/tensor.h", "dtype.h", "error.h", "extra/c_env_api.h", "function.h")


class _Arguments(list[str]):
    def __str__(self) -> str:
        return ", ".join(self)


def make_cpp_args(*values: object) -> list[str]:
    """Values as the arguments of a C++ template."""

    def word(value: object) -> str:
        if isinstance(value, torch.dtype):
            return _TYPES[value]
        return str(value).lower() if isinstance(value, bool) else str(value)

    return _Arguments(map(word, values))


def load_jit(
    *names: str,
    cuda_files: Sequence[str],
    cuda_wrappers: Sequence[tuple[str, str]],
    extra_cuda_cflags: Sequence[str] = (),
) -> Any:
    """A module that has each wrapper's C++ function under the wrapper's name."""
    if not (shutil.which("nvcc") and importlib.util.find_spec("tvm_ffi")):
        raise Unsupported("SGLang's CUDA kernels need nvcc and the package apache-tvm-ffi")
    jit = Path(sys.modules["sglang"].__path__[0], "kernels", "jit")
    if not (jit / "include").is_dir():
        folder = jit.parents[2]
        if folder.is_relative_to(cache_folder()):
            raise Unsupported(f"{folder} has no CUDA sources: delete it, to fetch it again")
        raise Unsupported(f"this SGLang has no CUDA sources in {jit}")
    lines = [
        *(f"#include <tvm/ffi/{header}>" for header in _HEADERS),
        *(f'#include "{jit / "csrc" / file}"' for file in cuda_files),
        "namespace sglang {",
        *(f"TVM_FFI_DLL_EXPORT_TYPED_FUNC({name}, ({code}));" for name, code in cuda_wrappers),
        "}",
    ]
    library = _built("\n".join(lines), [*_flags(jit), *extra_cuda_cflags], jit)
    return importlib.import_module("tvm_ffi").load_module(str(library))


def clusters(cluster_size: int, occupancy: int) -> int:
    """How many clusters of blocks the GPU runs at once."""
    name = "get_max_active_clusters"
    probe = load_jit(cuda_files=["occupancy/cluster_probe.cuh"], cuda_wrappers=[(name, name)])
    return int(probe[name](cluster_size, occupancy))


def _flags(jit: Path) -> list[str]:
    found = importlib.import_module("tvm_ffi.libinfo")
    major, minor = gpu().capability
    chip = f"{major}{minor}{'a' if major >= 9 else ''}"
    folders = (jit / "include", found.find_include_path(), found.find_dlpack_include_path())
    return [
        *("-shared", "-Xcompiler", "-fPIC", "-std=c++20", "-O3", "--expt-relaxed-constexpr"),
        f"-gencode=arch=compute_{chip},code=sm_{chip}",
        f"-DSGL_CUDA_ARCH={major}{minor}0",
        *(f"-I{folder}" for folder in folders),
        *(f"-L{Path(found.find_libtvm_ffi()).parent}", "-ltvm_ffi"),
    ]


def _built(source: str, flags: list[str], jit: Path) -> Path:
    """The library is kept until a source changes. Two processes may build it at once."""
    changed = max(path.stat().st_mtime for path in jit.rglob("*.*h"))
    digest = hashlib.sha256(repr((source, flags, changed)).encode()).hexdigest()
    library = cache_folder() / "builds" / f"sglang-{digest[:24]}.so"
    if not library.is_file():
        library.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=library.parent) as folder:
            Path(folder, "unit.cu").write_text(source + "\n")
            command = ["nvcc", "unit.cu", "-o", "unit.so", *flags]
            done = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
            if done.returncode:
                raise RuntimeError(f"nvcc failed: {done.stderr[-2000:]}")
            Path(folder, "unit.so").replace(library)
    return library
