# mypy: ignore-errors
"""Runs a Triton kernel without a GPU."""

import collections
import inspect
import os

import numpy as np
import torch

from .calling import BUFFERS, SCRATCH
from .data import Failure


def interpret_triton():
    """With kernel-oracle's repairs and bounds check or, if it is not installed, the main ones."""
    os.environ["TRITON_INTERPRET"] = "1"
    try:
        from oracle.runtimes import bounds, interpreters
    except ImportError:
        print("Note: Triton's interpreter is only partly repaired here. Trust a GPU over it.")
        from triton.runtime import interpreter

        repair_numbers(interpreter)
        repair_launches(interpreter)
        return

    class Arrays(collections.UserDict):
        def items(self):
            return [(name, each.array) for name, each in (BUFFERS | SCRATCH).items()]

    interpreters.prepare(True, lambda: None)
    bounds.watched.set(Arrays())


def repair_numbers(interpreter):
    """The stock interpreter computes on the raw bits of bfloat16 and fp8, and rounds wrongly."""
    tl, builder, handle = interpreter.tl, interpreter.InterpreterBuilder, interpreter.TensorHandle
    narrow = {"bf16": torch.bfloat16, "fp8e4nv": torch.float8_e4m3fn, "fp8e5": torch.float8_e5m2}

    def widen(x):
        if not (dtype := narrow.get(x.dtype.scalar.name)):
            return x.data
        return torch.tensor(np.array(x.data).view(f"i{dtype.itemsize}")).view(dtype).float().numpy()

    def store(data, kind):
        if data.dtype == bool and kind.is_floating():  # a comparison
            return handle(data, kind)
        if not (dtype := narrow.get(kind.name)):
            return handle(data.astype(interpreter._get_np_dtype(kind)), kind)
        limit = torch.finfo(dtype).max if dtype.itemsize == 1 else torch.inf
        rounded = torch.tensor(data.astype(np.float32)).clamp(-limit, limit).to(dtype)
        return handle(rounded.view(getattr(torch, f"uint{8 * dtype.itemsize}")).numpy(), kind)

    def binary_op(self, a, b, op, stock=builder.binary_op):
        if a.dtype.scalar.name not in narrow:
            return stock(self, a, b, op)
        return store(op(widen(a), widen(b)), a.dtype.scalar)

    def cast(self, x, kind, rounding=None):
        return store(widen(x) + 0 if x.data.dtype == bool else widen(x), kind.scalar)

    builder.binary_op, builder.cast_impl, builder.create_fp_to_fp = binary_op, cast, cast
    builder.get_bf16 = lambda self, value: store(np.array([value]), tl.bfloat16)
    builder.create_dot = lambda self, a, b, c, *_: store(
        np.matmul(widen(a), widen(b), dtype=c.data.dtype) + c.data, c.dtype.scalar
    )


def repair_launches(interpreter):
    """Allow loop bounds from memory, obey `tl.int64` annotations, and check each access."""
    tl, builder, allowed = interpreter.tl, interpreter.InterpreterBuilder, []

    def patch_tensor(tensor, scope, stock=interpreter._patch_lang_tensor):
        stock(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    def launch(self, *args, stock=interpreter.GridExecutor.__call__, **kwargs):
        parameters = inspect.signature(self.fn).parameters
        kwargs |= dict(zip(parameters, args, strict=False))
        ours = {x.memory.data_ptr(): x for x in (BUFFERS | SCRATCH).values()}
        allowed[:] = [(x.array.data_ptr(), x.span * x.array.itemsize) for x in ours.values()]
        for name, value in kwargs.items():
            if torch.is_tensor(value) and (own := value.untyped_storage()).data_ptr() not in ours:
                allowed.append((own.data_ptr(), own.nbytes()))
            elif name in parameters and parameters[name].annotation in (tl.int64, "tl.int64"):
                wide = interpreter.TensorHandle(np.array([value], np.int64), tl.int64)
                kwargs[name] = tl.tensor(wide, tl.int64)
        stock(self, **kwargs)

    def checked(stock, access, mask_at):
        def touch(self, *args):
            mask = args[mask_at]
            mask.data = mask.data.astype(bool)  # the stock interpreter can make a mask of integers
            left = args[0].data[np.broadcast_to(mask.data, args[0].data.shape)]
            for start, size in allowed:
                left = left[(left < start) | (left >= start + size)]
            if left.size:
                raise Failure(f"a {access} is out of bounds")
            return stock(self, *args)

        return touch

    interpreter._patch_lang_tensor, interpreter.GridExecutor.__call__ = patch_tensor, launch
    builder.create_masked_load = checked(builder.create_masked_load, "load", 1)
    builder.create_masked_store = checked(builder.create_masked_store, "store", 2)
