"""NVIDIA's extras, which the stock interpreter lacks. `libdevice` is computed in float64."""

import importlib
from collections.abc import Callable

import numpy as np
import torch
import triton.language as tl
from triton.runtime.interpreter import interpreter_semantic as semantic

from oracle.declare import Unsupported
from oracle.runtimes.triton_repair.arithmetic import Patches, handle

_LIKE_NUMPY = (
    *("abs", "ceil", "floor", "trunc", "rint", "sqrt", "cbrt", "hypot", "copysign", "fmod", "pow"),
    *("exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "isnan", "isinf"),
    *("sin", "cos", "tan", "sinh", "cosh", "tanh", "asin", "acos", "atan", "atan2", "atanh"),
)
_FAST = ("sin", "cos", "tan", "tanh", "exp", "log", "log2", "log10", "pow")
FORMULAS: dict[str, Callable[..., np.ndarray]] = {
    **{name: getattr(np, name) for name in _LIKE_NUMPY},
    **{f"fast_{name}f": getattr(np, name) for name in _FAST},
    **dict.fromkeys(("fast_dividef", "div_rn"), np.divide),
    **dict.fromkeys(("nearbyint", "llrint", "float2int_rn"), np.rint),
    **dict.fromkeys(("round", "llround"), lambda x: np.trunc(x + np.copysign(0.5, x))),
    **dict.fromkeys(("rsqrt", "rsqrt_rn"), lambda x: 1 / np.sqrt(x)),
    **dict.fromkeys(("fma", "fma_rn"), lambda x, y, z: x * y + z),
    **dict.fromkeys(("finitef", "isfinited"), np.isfinite),
    "add_rn": np.add,
    "sub_rn": np.subtract,
    "mul_rn": np.multiply,
    "rcp_rn": np.reciprocal,
    "sqrt_rn": np.sqrt,
    "erf": lambda x: torch.erf(torch.from_numpy(x)).numpy(),
}
_INTEGRAL = {"llrint": tl.int64, "llround": tl.int64, "float2int_rn": tl.int32}


def replacements() -> Patches:
    """A stand-in for each function of the portable module and of NVIDIA's."""
    portable = importlib.import_module("triton.language.extra.libdevice")
    nvidia = importlib.import_module("triton.language.extra.cuda.libdevice")
    names = [name for name, member in vars(portable).items() if callable(member)]
    patches: Patches = {
        (each, name): _function(name) for each in (portable, nvidia) for name in names
    }
    for module in (tl.extra.cuda, tl.extra.cuda.gdc):  # launches never overlap here
        patches |= {(module, name): lambda: None for name in ("gdc_wait", "gdc_launch_dependents")}
    return patches


def _function(name: str) -> Callable[..., tl.tensor]:
    def function(*arguments: object) -> tl.tensor:
        if name not in FORMULAS:
            raise Unsupported(f"Triton's interpreter has no libdevice.{name}: run on a GPU")
        operands = [semantic.to_tensor(argument) for argument in arguments]
        data = FORMULAS[name](*(each.handle.data.astype(np.float64) for each in operands))
        dtype = tl.int1 if data.dtype == bool else _INTEGRAL.get(name, operands[0].dtype)
        is_block = any(each.type.is_block() for each in operands)
        result_type = tl.block_type(dtype, list(data.shape)) if is_block else dtype
        return tl.tensor(handle(data, dtype), result_type)

    return function
