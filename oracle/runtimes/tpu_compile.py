"""Compile for TPUs that are not here, with libtpu's compiler. Importing this imports no JAX."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import importlib.util
import os
import warnings
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

from oracle.runtimes import compiled, pallas_interpreter
from oracle.runtimes.faults import Fault
from oracle.runtimes.releases import cache_folder

if TYPE_CHECKING:
    import jax

__all__ = ["CHIPS", "for_chips"]

CHIPS = ("v5e", "v6e")

# libtpu must ask no metadata server, keep no logs and let each worker load it.
_SETTINGS = {
    "TPU_SKIP_MDS_QUERY": "1",
    "ENABLE_RUNTIME_UPTIME_TELEMETRY": "0",
    "TPU_ACCELERATOR_TYPE": "v5litepod-4",
    "TPU_WORKER_HOSTNAMES": "localhost",
    "TPU_LOG_DIR": "disabled",
    "ALLOW_MULTIPLE_LIBTPU_LOAD": "1",
}


def for_chips(function: Callable[..., object], *arrays: jax.Array) -> None:
    """Compile `function(*arrays)` for each chip, if libtpu is installed. Nothing is run.

    Only the arrays' shapes count, so under `jax.jit` this happens once for each. A function that
    does not fit a chip's memory, or that its compiler rejects, raises `Fault`.
    """
    if importlib.util.find_spec("libtpu") is None:
        return
    for chip in CHIPS:
        device = _device(chip)
        with _compiling_for(chip, device):
            _compile_once(chip, _lowered(function, arrays, device))
        compiled.for_chip(chip)


def _lowered(
    function: Callable[..., object], arrays: tuple[jax.Array, ...], device: jax.Device
) -> jax.stages.Lowered:
    """Arrays are donated and laid out as XLA likes: a copy compiles slower than most kernels."""
    import jax
    from jax.experimental.layout import Format, Layout

    free = Format(Layout.AUTO, jax.sharding.SingleDeviceSharding(device))
    jitted = jax.jit(
        function, in_shardings=free, out_shardings=free, donate_argnums=range(len(arrays))
    )
    with warnings.catch_warnings(action="ignore"):  # that some donations go unused
        return jitted.lower(*(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in arrays))


def _compile_once(chip: str, lowered: jax.stages.Lowered) -> None:
    """Workers, and later runs, learn from an empty file that this program has compiled."""
    version = importlib.import_module("libtpu").__version__
    digest = hashlib.sha256(f"{version} {chip} {lowered.as_text()}".encode()).hexdigest()
    receipt = cache_folder() / "tpu" / digest
    if not receipt.exists():
        lowered.compile()
        with contextlib.suppress(OSError):
            receipt.parent.mkdir(parents=True, exist_ok=True)
            receipt.touch()


@functools.cache
def _device(chip: str) -> jax.Device:
    from jax.experimental import topologies

    os.environ.update(_SETTINGS | dict(os.environ))
    return topologies.get_topology_desc(f"{chip}:2x2", "tpu").devices[0]


@contextlib.contextmanager
def _compiling_for(chip: str, device: jax.Device) -> Iterator[None]:
    from jax.sharding import AbstractDevice, AbstractMesh, use_abstract_mesh

    mesh = AbstractMesh((), (), abstract_device=AbstractDevice(device.device_kind, 1, "tpu"))
    try:
        with use_abstract_mesh(mesh), pallas_interpreter.suspended():
            yield
    except Exception as error:
        reason = str(error).strip().partition("\n")[0][:400]
        if "RESOURCE_EXHAUSTED" in reason:
            facts = f"The kernel does not fit in the memory of a TPU {chip}: {reason}"
            raise Fault("exception", "tpu-memory", facts) from error
        facts = f"The kernel does not compile for a TPU {chip}: {reason}"
        raise Fault("exception", "tpu-compile", facts) from error
