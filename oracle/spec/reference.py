"""Runs an author's functions. Whatever goes wrong in them is a usage error that names the line."""

from __future__ import annotations

import contextlib
import functools
import traceback
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from oracle.core.case import require
from oracle.core.violation import Violation
from oracle.declare import Unsupported, UsageError, dtype_name, parameters
from oracle.spec.shapes import Sizes
from oracle.spec.signature import Signature

Named = Mapping[str, object]
_PLUMBING = str(Path(__file__).parents[1]), str(Path(torch.__file__).parent)
_parameters = functools.lru_cache(maxsize=256)(parameters)


class Overflow(Exception):
    """A value of the reference leaves the range of float32, so no kernel need be right here."""


def located(function: Callable[..., object], last: bool = False) -> str:
    """The file and the first or the last line of a function, in brackets."""
    if not (code := getattr(function, "__code__", None)):
        return ""
    line = max(filter(None, (n for *_, n in code.co_lines()))) if last else code.co_firstlineno
    return f" ({code.co_filename}, line {line})"


def raised_at(error: BaseException) -> str:
    """The author's innermost line in a traceback, in brackets."""
    frames = traceback.extract_tb(error.__traceback__)
    own = [each for each in frames if not each.filename.startswith((*_PLUMBING, "<frozen"))]
    own = [each for each in own if each.filename != contextlib.__file__]
    own = [each for each in own if "site-packages" not in each.filename] or own
    return f" ({own[-1].filename}, line {own[-1].lineno}: `{own[-1].line}`)" if own else ""


@contextlib.contextmanager
def blamed_on_author(what: str) -> Iterator[None]:
    """`what` names the function and its arguments."""
    try:
        yield
    except (Overflow, Violation, Unsupported, MemoryError):
        raise
    except UsageError as error:
        raise UsageError(f"{what}: {error}{raised_at(error)}") from None
    except Exception as error:
        if "allocate memory" in str(error):
            raise MemoryError(str(error)) from None
        words = next(iter(str(error).splitlines()), "")
        hint = ". Indices need oracle.below(AXIS)" if "out of bounds" in words else ""
        raise UsageError(
            f"{what}: it raised {type(error).__name__}: {words}{raised_at(error)}{hint}"
        ) from None


def call(function: Callable[..., Any], available: Named) -> Any:
    """Call a function with those values that it names."""
    return function(**{name: available[name] for name in _parameters(function)})


def widened(value: object) -> object:
    """A copy of a tensor, in float64 if it is a floating-point one."""
    if not isinstance(value, Tensor):
        return value
    dtype = torch.float64 if value.is_floating_point() else value.dtype
    return value.to(dtype, copy=True, memory_format=torch.contiguous_format)


def by_name(signature: Signature, returned: object) -> dict[str, object]:
    """What a function gave for each result."""
    items = returned if isinstance(returned, tuple | list) else [returned]
    wanted = len(signature.results)
    require(len(items) == wanted, f"it returns {len(items)} results, and the op has {wanted}")
    return dict(zip(signature.results, items, strict=True))


def as_returned(signature: Signature, results: Named) -> object:
    """Results as the reference returns them."""
    listed = tuple(results.get(name) for name in signature.results)
    return listed[0] if signature.single else listed


def checked_results(
    signature: Signature, function: Callable[..., object], returned: object, sizes: Sizes
) -> dict[str, Tensor]:
    """What a reference returned, if that is what its annotation says."""
    try:
        found = {}
        for name, value in by_name(signature, returned).items():
            shape = signature.results[name]
            value = torch.tensor(value) if isinstance(value, int) else value
            if not isinstance(value, Tensor):
                raise UsageError(f"it returns a {type(value).__name__} for {name}, not a tensor")
            require(
                value.shape == shape.at(sizes),
                f"it returns {name} with the shape {list(value.shape)}, and the annotation"
                f' "{" ".join(shape.dims)}" is {list(shape.at(sizes))}',
            )
            require(
                value.is_floating_point() == shape.floating,
                f"it returns {name} in {dtype_name(value.dtype)}, and the annotation says"
                f" {shape.dtype_name or 'Float'}",
            )
            found[name] = value.detach()
    except UsageError as error:
        raise UsageError(f"{error}{located(function, last=True)}") from None
    return found
