"""What a kernel says about itself: the `kernel` decorator and its options."""

from __future__ import annotations

import difflib
import functools
import inspect
import math
import operator
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field
from types import MethodType
from typing import TYPE_CHECKING, Any, Protocol, TypeVar, cast, runtime_checkable

if TYPE_CHECKING:
    from oracle.core.op import Op

__all__ = ["Kernel", "Options", "Unsupported", "UsageError", "declaration", "kernel"]

Function = TypeVar("Function", bound=Callable[..., Any])

DTYPES = ("bfloat16", "float16", "float32")
QUANTISED = ("float8_e4m3fn", "float8_e5m2", "int8")
FOUR_BITS = ("int4", "nvfp4", "nvfp4_4over6")  # cache dtypes with two codes in a byte
FORMATS = (*DTYPES, "tf32", "float8_e4m3fn", "float8_e5m2")
HAZARDS = (
    "finite_unused_slots",
    "finite_outside_window",
    "dense_inputs",
    "same_kv_strides",
    "no_empty_sequences",
    "no_prefix",
    "empty_is_minus_inf",
    "small_pool",
    "no_padding_slots",
    "scratch_page_tail",
    "even_shards",
    "packed_heads",
    "padded_table",
    "open_prefix",
    "causal_mask",
    *("scratch_null_slot", "unsigned_zeros"),
    "small_tensors",
    "moderate_values",
    "aligned_rows",
)
PROMISES = (
    *("deterministic", "batch_invariant", "chunk_invariant", "page_invariant", "graph_safe"),
    "alignment_safe",
)
SCALES = ("q_scale", "k_scale", "v_scale")
COLLECTIVES = ("cp_attention", "cp_all_gather")  # the ops that need several processes
MAX_HEAD_SIZE = 4096
MAX_PAGE_SIZE = 65536
MAX_HEADS = 1024
MAX_QUERY_LEN = 1024  # of a kernel whose sequences all have the same number of queries

_DTYPE_ALIASES = {
    "bf16": "bfloat16",
    "fp16": "float16",
    "half": "float16",
    "fp32": "float32",
    "fp8": "float8_e4m3fn",
    "fp8_e4m3": "float8_e4m3fn",
    "fp8_e5m2": "float8_e5m2",
}


class Unsupported(Exception):
    """Raised by a kernel to refuse an input. The case counts as refused, never as passed."""


class UsageError(ValueError):
    """The oracle was asked for something it cannot do. The message names cause and remedy."""


@dataclass(frozen=True)
class Options:
    """The keyword arguments of `kernel`, normalised. An empty tuple of sizes means the defaults."""

    device: str | None = None
    framework: str = "torch"
    dtypes: tuple[str, ...] = ("bfloat16", "float16")
    cache_dtypes: tuple[str, ...] = ("auto",)
    weight_dtypes: tuple[str, ...] | Mapping[str, tuple[str, ...]] = ()
    ignored_scales: tuple[str, ...] = ()
    layout: str = "nhd"
    head_sizes: tuple[int, ...] = ()
    value_sizes: tuple[int, ...] = ()
    state_sizes: tuple[int, ...] = ()
    page_sizes: tuple[int, ...] = ()
    query_lens: tuple[int, ...] = ()
    windows: tuple[int, ...] = ()
    softcaps: tuple[float, ...] = ()
    heads: tuple[tuple[int, int], ...] = ()
    supports: Callable[..., object] | None = None
    assumes: tuple[str, ...] = ()
    promises: tuple[str, ...] = ()
    numerics: Mapping[str, str] = field(default_factory=dict)
    lse_base: float = math.e
    ties: str = "any"
    eps: float = 1e-6
    weight_offset: float = 0.0
    cp_mode: str = "round_robin"
    state_dtypes: tuple[str, ...] = ("float32", "auto")
    padding_slot: int | None = None
    max_beta: float = 1.0
    min_log_decay: float | None = None
    own: Mapping[str, object] = field(default_factory=dict)  # for a defined op's axes and scalars

    def declares(self, option: str) -> bool:
        """Whether the option was given, as opposed to left at its default."""
        return getattr(self, option) is not getattr(Options, option, None)


@runtime_checkable
class Defined(Protocol):
    """What `oracle.op` makes of a function."""

    name: str

    @property
    def keywords(self) -> Collection[str]: ...

    @property
    def hazards(self) -> Collection[str]: ...

    def op_type(self) -> type[Op]: ...


DEFINED: dict[str, Defined] = {}  # by name; ours are not among them


@functools.cache
def load_shipped_ops() -> None:
    """Import what installed packages list under the entry point `oracle.ops`."""
    from importlib.metadata import entry_points

    for entry in entry_points(group="oracle.ops"):
        try:
            entry.load()
        except Exception as error:
            message = f"the entry point {entry.name} = {entry.value} cannot be loaded: {error!r}"
            raise UsageError(message) from None


@dataclass(frozen=True)
class Kernel:
    """A function, the op that it claims to compute, and the arguments that it names."""

    op: str
    function: Callable[..., Any]
    wants: tuple[str, ...]
    options: Options
    declared: Callable[..., Any] | None = field(default=None, compare=False)  # as `kernel` gave it
    problem: str | None = None  # why it cannot be called
    definition: Defined | None = None  # of its op, unless that is one of ours

    def names(self, *arguments: str) -> bool:
        """Whether the function takes any of these arguments."""
        return any(argument in self.wants for argument in arguments)


def kernel(op: str | Defined, /, **options: Any) -> Callable[[Function], Function]:
    """Declare that a function computes `op`. It stays callable as it was.

    The function is called by keyword with the arguments that it names. `Options` lists the
    options, and docs/adapters.md explains them.
    """
    if not isinstance(op, str | Defined):
        raise UsageError('name the op first, as in @oracle.kernel("paged_attention")')
    name, definition = (op, DEFINED.get(op)) if isinstance(op, str) else (op.name, op)
    try:
        parsed = parse_options(options, definition)
    except UsageError:  # the options may be those of an op that a package ships
        load_shipped_ops()
        parsed = parse_options(options, definition := definition or DEFINED.get(name))

    def declare(function: Function) -> Function:
        wants = parameters(function)

        @functools.wraps(function)
        def declared(*args: Any, **kwargs: Any) -> Any:
            _announce(found, args, kwargs)
            return function(*args, **kwargs)

        found = Kernel(name, function, wants, parsed, declared, definition=definition)
        vars(declared)["__oracle__"] = found
        for witness in WITNESSES:
            witness(found)
        return cast(Function, declared)

    return declare


WITNESSES: list[Callable[[Kernel], None]] = []  # each is shown every declaration
# Each is shown every call of a declared function, before it is made: (kernel, args, kwargs).
OBSERVERS: list[Callable[[Kernel, tuple[Any, ...], dict[str, Any]], None]] = []


def _announce(called: Kernel, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    for observe in tuple(OBSERVERS):
        observe(called, args, kwargs)


def declaration(thing: object) -> Kernel | None:
    """The `Kernel` behind a decorated function, and None for anything else."""
    function = thing.__func__ if type(thing) is MethodType else thing
    found = inspect.getattr_static(function, "__oracle__", None)
    return found if isinstance(found, Kernel) else None


def parameters(function: Callable[..., Any]) -> tuple[str, ...]:
    """The names that a function must be called with."""
    if not callable(function):
        raise UsageError(f"expected a function, not {function!r}")
    bound, inner = set[str](), function
    while isinstance(inner, functools.partial):
        bound, inner = bound | inner.keywords.keys(), inner.func
    found = inspect.signature(function).parameters.values()
    for each in found:
        if each.kind not in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY):
            raise UsageError(
                f"{getattr(function, '__name__', 'the function')} takes `{each}`, but it is called"
                " by keyword with only the arguments it names: list each one as a plain parameter"
            )
    return tuple(each.name for each in found if each.name not in bound)


def choose(what: str, given: Any, known: Collection[str]) -> str:
    """`given` if it is among `known`; otherwise a usage error that suggests the nearest name."""
    if isinstance(given, str) and given in known:
        return given
    raise UsageError(unknown(what, given, known))


def unknown(what: str, given: Any, known: Collection[str]) -> str:
    text = str(given).lower()
    close = difflib.get_close_matches(text, list(known), n=5, cutoff=0.5)
    nearest = [name for name in close if _is_slip(text, name.lower())]
    hint = f"Did you mean {nearest[0]!r}? " if nearest else ""
    return f"unknown {what} {given!r}. {hint}Choose from: {', '.join(known)}"


def _is_slip(given: str, name: str) -> bool:
    """False for another thing with a word in common, as `value_size` and `page_size` are."""
    ours, theirs = given.split("_"), name.split("_")
    rest = ["".join(w for w in a if w not in b) for a, b in ((ours, theirs), (theirs, ours))]
    shorter, longer = sorted(rest, key=len)
    return (
        longer.startswith(shorter) or difflib.SequenceMatcher(None, shorter, longer).ratio() >= 0.6
    )


def dtype_name(dtype: object) -> str:
    """The name of a dtype given as text, or as a torch, NumPy or JAX object."""
    name = str(getattr(dtype, "__name__", dtype)).lower().removeprefix("torch.")
    return _DTYPE_ALIASES.get(name, name)


def parse_options(given: Mapping[str, Any], definition: Defined | None = None) -> Options:
    """Validate and normalise the decorator's keywords. None stands for the default."""
    keywords, hazards = (definition.keywords, definition.hazards) if definition else ((), ())
    known = list(dict.fromkeys([*_PARSERS, "sizes", *keywords]))
    assumes = _each(lambda name: choose("hazard", name, (*HAZARDS, *hazards)), empty=True)
    parsed: dict[str, Any] = {"own": {name: given[name] for name in given if name in keywords}}
    for name, value in given.items():
        if choose("option", name, known) in keywords:
            continue
        if name == "sizes":  # our own ops are not imported yet, so their axes are checked later
            if not isinstance(value, Mapping | None):
                raise UsageError(f'sizes={value!r}: give a dict, such as {{"width": [7168]}}')
            parsed["own"] |= value or {}
            continue
        parser = assumes if name == "assumes" else _PARSERS[name]
        try:
            if value is not None:
                parsed[name] = parser(value)
        except (TypeError, ValueError) as error:
            raise UsageError(f"{name}={value!r}: {error}") from None
    return Options(**parsed)


def _each(parse: Callable[[Any], Any], *, empty: bool = False) -> Callable[[Any], tuple]:
    """A parser for a list of values, which also takes one value alone."""

    def parse_all(values: Any) -> tuple:
        if isinstance(values, str | type) or not isinstance(values, Iterable):
            values = [values]
        elif isinstance(values, set | frozenset):
            values = sorted(values, key=str)
        parsed = tuple(dict.fromkeys(map(parse, values)))
        if not parsed and not empty:
            raise ValueError("an empty list leaves nothing to check; name a value or omit it")
        return parsed

    return parse_all


def _size(value: Any, limit: int) -> int:
    if not 1 <= operator.index(value) <= limit:
        raise ValueError(f"{value} is outside the limits, 1 to {limit}")
    return int(value)


def _head_pair(pair: Any) -> tuple[int, int]:
    if not isinstance(pair, Collection) or len(pair) != 2:
        raise ValueError("give pairs of query and KV heads, such as [(32, 8)]")
    q_heads, kv_heads = (_size(count, MAX_HEADS) for count in pair)
    if q_heads % kv_heads:
        raise ValueError(f"{kv_heads} KV heads do not divide {q_heads} query heads")
    return q_heads, kv_heads


def _numerics(given: Any) -> dict[str, str]:
    if not isinstance(given, Mapping):
        raise ValueError('give a dict, such as {"sums": "bfloat16"}')
    stages = ("operands", "weights", "sums")
    return {
        choose("stage", stage, stages): choose("format", dtype_name(name), FORMATS)
        for stage, name in given.items()
    }


def _weight_dtypes(given: Any) -> tuple[str, ...] | dict[str, tuple[str, ...]]:
    listed = _each(lambda dtype: choose("weight dtype", dtype_name(dtype), ("auto", *DTYPES)))
    if isinstance(given, Mapping):
        return {name: listed(dtypes) for name, dtypes in given.items()}
    return listed(given)


def _lse_base(base: Any) -> float:
    if base not in ("e", math.e, 2, "2"):
        raise ValueError('give "e" or 2')
    return 2.0 if base in (2, "2") else math.e


def _number(value: Any, least: float = -math.inf) -> float:
    if not math.isfinite(value) or value < least:
        raise ValueError("give a finite number" + (" that is not negative" if least == 0 else ""))
    return float(value)


def _one_of(value: float, *allowed: float) -> float:
    if isinstance(value, bool) or value not in allowed:
        raise ValueError(f"give {' or '.join(map(str, allowed))}")
    return value


def _positive(value: float) -> float:
    if _number(value) <= 0:
        raise ValueError("give a number above 0, such as 50")
    return float(value)


def _negative(value: float) -> float:
    if _number(value) >= 0:
        raise ValueError("give a number below 0, such as -5")
    return float(value)


def _predicate(function: Any) -> Callable[..., object]:
    parameters(function)
    return function


_PARSERS: dict[str, Callable[[Any], Any]] = {
    "device": lambda name: str(name).lower(),
    "framework": lambda name: choose("framework", name, ("torch", "jax", "numpy")),
    "dtypes": _each(lambda dtype: choose("dtype", dtype_name(dtype), DTYPES)),
    "cache_dtypes": _each(
        lambda dtype: choose(
            "cache dtype", dtype_name(dtype or "auto"), ("auto", *DTYPES, *QUANTISED, *FOUR_BITS)
        )
    ),
    "weight_dtypes": _weight_dtypes,
    "ignored_scales": _each(lambda name: choose("scale", name, SCALES), empty=True),
    "layout": lambda name: str(name).lower(),
    "head_sizes": _each(lambda size: _size(size, MAX_HEAD_SIZE)),
    "value_sizes": _each(lambda size: _size(size, MAX_HEAD_SIZE)),
    "state_sizes": _each(lambda size: _size(size, MAX_HEAD_SIZE)),
    "page_sizes": _each(lambda size: _size(size, MAX_PAGE_SIZE)),
    "query_lens": _each(lambda count: _size(count, MAX_QUERY_LEN)),
    "windows": _each(lambda size: _size(size, 2**31 - 1)),
    "softcaps": _each(_positive),
    "heads": _each(_head_pair),
    "supports": _predicate,
    "assumes": _each(lambda name: choose("hazard", name, HAZARDS), empty=True),
    "promises": _each(lambda name: choose("promise", name, PROMISES), empty=True),
    "numerics": _numerics,
    "lse_base": _lse_base,
    "ties": lambda rule: choose("rule for ties", rule, ("any", "first", "last")),
    "eps": lambda value: _number(value, 0),
    "weight_offset": _number,
    "cp_mode": lambda name: choose("mode", name, ("round_robin", "zigzag")),
    "state_dtypes": _each(lambda x: choose("state dtype", dtype_name(x), ("auto", *DTYPES))),
    "padding_slot": lambda slot: int(_one_of(slot, -1, 0)),
    "max_beta": lambda most: float(_one_of(most, 1, 2)),
    "min_log_decay": _negative,
}
