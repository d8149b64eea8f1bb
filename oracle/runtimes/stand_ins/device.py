"""Without a GPU, a launcher that asks about the device hears of an H100.

Nothing can be allocated or run on it, and `torch.cuda.is_available()` stays false. What needs more
than an answer is refused, and is no fault of the kernel's. This module imports no framework.
"""

from __future__ import annotations

import ast
import contextlib
import linecache
import re
import sys
import traceback
from types import ModuleType, SimpleNamespace
from typing import TYPE_CHECKING, NoReturn, Self

from oracle.declare import Unsupported
from oracle.runtimes.stand_ins import H100

if TYPE_CHECKING:
    import torch

__all__ = ["HINT", "Absent", "answer_for_torch", "answer_for_triton", "needs_gpu"]

HINT = "run on a GPU"
_NAME, _MEMORY, _REGISTERS = "NVIDIA H100 80GB HBM3", 85_029_158_912, 65_536
_NO_GPU = re.compile(
    r"Torch not compiled with CUDA enabled|0 active drivers|Found no NVIDIA driver"
    r"|No (CUDA|HIP) GPUs are available|CUDA driver version is insufficient|libcuda\.so"
    r"|Expected a cuda device|Tried to instantiate dummy base class|not linked with support for"
    r" cuda|Cannot access accelerator device|pin_memory=True requires|Cannot get CUDA generator"
    r"|with arguments from the 'CUDA' backend|module 'torch\._C' has no attribute '_cuda_\w+"
    r"|with arguments from the 'CPU' backend(?=(?s:.*)backends: \[CUDA)|CUDA_HOME environment"
    r"|[Mm]ust be (an? |on (an? |the )?)?(CUDA|cuda|GPU)\b(?! graph)"
)
_ASKS_FOR_CUDA = re.compile(r"\.is_cuda\b|cuda\.is_available\(|\.type\b.*'cuda'")


class Absent:
    """An object that only a GPU can give. Its `known` attributes are all that may be used."""

    def __init__(self, what: str, **known: object) -> None:
        vars(self).update(known, _what=what)

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("__"):
            raise AttributeError(name)
        raise Unsupported(f"it needs a GPU for `{name}` of {self._what}: {HINT}")


def _nothing(*args: object, **kwargs: object) -> None:
    """All work is done by the time that a launch returns."""


class Selected(contextlib.ContextDecorator):
    """Choosing a device or a stream changes nothing."""

    __init__ = __exit__ = _nothing

    def __enter__(self) -> Self:
        return self


class Event:
    __init__ = record = wait = synchronize = _nothing

    def query(self) -> bool:
        return True

    def elapsed_time(self, end: Event) -> NoReturn:
        raise Unsupported(f"it times its launches: {HINT}")


class Stream(Selected):
    cuda_stream = stream_id = device_index = 0
    wait_stream = wait_event = synchronize = _nothing
    query = Event.query

    def record_event(self, event: Event | None = None) -> Event:
        return event or Event()


_PROPERTIES = SimpleNamespace(
    name=_NAME,
    major=H100.capability[0],
    minor=H100.capability[1],
    multi_processor_count=H100.multiprocessors,
    total_memory=_MEMORY,
    L2_cache_size=50 * 2**20,
    shared_memory_per_block=48 * 1024,
    shared_memory_per_block_optin=H100.shared_memory,
    shared_memory_per_multiprocessor=228 * 1024,
    regs_per_multiprocessor=_REGISTERS,
    max_threads_per_multi_processor=2048,
    max_threads_per_block=1024,
    warp_size=32,
    gcnArchName=_NAME,
    is_integrated=0,
    is_multi_gpu_board=0,
)
_CONSTANTS = {
    "get_device_properties": _PROPERTIES,
    "get_device_capability": H100.capability,
    "get_device_name": _NAME,
    "mem_get_info": (_MEMORY, _MEMORY),
    "current_device": 0,
    "is_bf16_supported": True,
    "is_current_stream_capturing": False,
    **dict.fromkeys(("current_stream", "default_stream"), Stream()),
    **dict.fromkeys(("set_device", "set_stream", "synchronize")),
}
_ANSWERS: dict[str, object] = {
    **{name: lambda *args, _is=value, **kwargs: _is for name, value in _CONSTANTS.items()},
    **dict.fromkeys(("device", "stream"), Selected),
    "Stream": Stream,
    "Event": Event,
    "nvtx": SimpleNamespace(range=Selected, range_push=_nothing, range_pop=_nothing, mark=_nothing),
}


def answer_for_torch(module: ModuleType) -> None:
    """`module` is torch. Its own code, which must not find a GPU, gets the true answers."""
    if module.accelerator.is_available():
        return
    stock = {name: getattr(module.cuda, name) for name in _ANSWERS}

    class Answering(ModuleType):
        def __getattribute__(self, name: str) -> object:
            value = super().__getattribute__(name)
            if name in stock and value is stock[name]:  # or else the target has its own stand-in
                asker = sys._getframe(1).f_globals.get("__name__", "")
                return value if asker.partition(".")[0] == "torch" else _ANSWERS[name]
            return value

    module.cuda.__class__ = Answering


def answer_for_triton(triton: ModuleType) -> None:
    """Give Triton a driver, and refuse the kernels that it would compile and launch with it."""
    import torch
    from triton.backends.compiler import GPUTarget

    if torch.accelerator.is_available():
        return
    properties = {
        "max_shared_mem": H100.shared_memory,
        "max_num_regs": _REGISTERS,
        "multiprocessor_count": H100.multiprocessors,
        "warpSize": 32,
        "sm_clock_rate": 1_980_000,
        "mem_clock_rate": 2_619_000,
        "mem_bus_width": 5120,
    }
    driver = Absent(
        "Triton's driver",
        utils=Absent("Triton's driver", get_device_properties=lambda device: dict(properties)),
        get_current_target=lambda: GPUTarget("cuda", 90, 32),
        get_current_stream=lambda device=0: 0,
        get_current_device=_ANSWERS["current_device"],
        get_device_capability=_ANSWERS["get_device_capability"],
        set_current_device=_nothing,
        get_active_torch_device=_cpu,
    )
    triton.runtime.driver.set_active(driver)
    triton.JITFunction.run = _refuse_launch


def _cpu() -> torch.device:
    """Where the interpreter's tensors are."""
    return sys.modules["torch"].device("cpu")


def _refuse_launch(kernel: object, *args: object, **kwargs: object) -> NoReturn:
    gluon = "Gluon" in type(kernel).__name__
    why = "Gluon has no interpreter" if gluon else "its kernel was defined with the interpreter off"
    raise Unsupported(f"it needs a GPU, since {why}: {HINT}")


def needs_gpu(error: BaseException) -> str | None:
    """A hint, if this was raised only because there is no GPU here."""
    if isinstance(error, Unsupported):
        return str(error) if str(error).endswith(HINT) else None
    torch = sys.modules.get("torch")
    if torch is None or torch.cuda.is_available():
        return None
    if getattr(error, "obj", None) is _PROPERTIES:
        return f"it needs a GPU for the property `{getattr(error, 'name', '')}`: {HINT}"
    if found := _NO_GPU.search(str(error)):
        line = next(each for each in str(error).splitlines() if found[0] in each)
        return f"it needs a GPU ({line.strip().partition('. ')[0][:130]}): {HINT}"
    if guard := _guard(error):
        return f"it insists on a GPU (`{guard[:130]}`): {HINT}"
    if error.__cause__:
        return needs_gpu(error.__cause__)
    return None


def _guard(error: BaseException) -> str | None:
    """The condition of the `assert`, or of the `if` around the `raise`, if it asks for CUDA."""
    for frame in traceback.extract_tb(error.__traceback__)[-1:]:
        with contextlib.suppress(SyntaxError):
            for node in ast.walk(ast.parse("".join(linecache.getlines(frame.filename)))):
                match node:
                    case ast.Assert(test) as statement:
                        pass
                    case ast.If(test, [ast.Raise() as statement]):
                        pass
                    case _:
                        continue
                raised = statement.lineno <= (frame.lineno or 0) <= (statement.end_lineno or 0)
                if raised and _ASKS_FOR_CUDA.search(ast.unparse(test)):
                    return ast.unparse(test)
    return None
