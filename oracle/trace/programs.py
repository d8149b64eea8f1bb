"""Turns the code in Trace files into functions that are all called alike."""

from __future__ import annotations

import ast
import contextlib
import hashlib
import importlib
import inspect
import sys
import tempfile
from collections.abc import Callable, Mapping, Sequence
from inspect import Parameter
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from oracle.core.case import require
from oracle.core.formats import bits
from oracle.declare import Unsupported, UsageError
from oracle.runtimes import releases
from oracle.runtimes.stand_ins.device import HINT
from oracle.trace.files import NOT_RUN, Definition, Solution

Values = Mapping[str, Any]
# It takes the inputs and buffers for the outputs, by name, and gives the results in order.
Program = Callable[[Values, Mapping[str, Tensor]], Sequence[Any]]
_REQUIRED = Parameter.empty


def digest(*parts: object) -> str:
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:20]


def folder() -> Path:
    return releases.cache_folder() / "trace"


def _unpacked(sources: Mapping[str, str]) -> Path:
    """The sources as a package in the cache, where Triton and tracebacks can read them."""
    home = folder() / f"trace_{digest(sources)}"
    try:
        if not home.is_dir():
            _write(sources, home)
    except (OSError, UnicodeError) as error:
        raise UsageError(f"its sources cannot be written to {home.parent}: {error}") from None
    return home


def _imported(home: Path, entry: str) -> ModuleType:
    if str(home.parent) not in sys.path:
        sys.path.append(str(home.parent))
    importlib.invalidate_caches()
    return importlib.import_module(".".join([home.name, *Path(entry).with_suffix("").parts]))


def _write(sources: Mapping[str, str], home: Path) -> None:
    home.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=home.parent) as scratch:
        for name, text in sources.items():
            path = Path(scratch, "sources", name)
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(text.encode())
        with contextlib.suppress(OSError):  # another worker was first
            Path(scratch, "sources").rename(home)


class Reference:
    """A definition's `run` or, as FlashInfer itself writes them, its last function."""

    def __init__(self, definition: Definition) -> None:
        self.definition = definition
        source = definition.reference.removeprefix("\ufeff")
        tree = ast.parse(source, f"the reference of {definition.name}")
        names = [node.name for node in tree.body if isinstance(node, ast.FunctionDef)]
        require(names, "its reference defines no function")
        module = _imported(_unpacked({"reference.py": source}), "reference.py")
        self.name = "run" if "run" in names else names[-1]
        self._run = getattr(module, self.name)
        self.parameters = _parameters(self._run, definition)
        self._returned: list[torch.dtype] = []
        constants = (node.value for node in ast.walk(tree) if isinstance(node, ast.Constant))
        self.numbers = {each for each in constants if isinstance(each, int | float)}

    def takes(self, name: str) -> bool:
        return name in self.parameters

    def needs(self, name: str) -> bool:
        return self.takes(name) and self.parameters[name].default is _REQUIRED

    def default(self, name: str) -> object:
        """What stands for an optional input that is not drawn."""
        if self.takes(name) and not self.needs(name):
            return self.parameters[name].default
        return True if name == "return_lse" else None

    def __call__(self, values: Values, _: object = None) -> list[Any]:
        """It works on copies. If it returns nothing, its results are those that it changed."""
        return self._on(_copies(values))

    def _on(self, given: Values) -> list[Any]:
        keywords = {y.name: given.get(x, self.default(x)) for x, y in self.parameters.items()}
        returned = self._run(**keywords)
        if returned is None:
            return [given.get(name) for name in self.definition.outputs]
        return _listed(returned, self.definition)

    def as_solution(self, values: Values, _: object) -> list[Any]:
        """With results in the dtypes that the definition states."""
        pairs = zip(self._on(given := _copies(values)), self._stated, strict=False)
        for name in sorted(given.keys() - self.definition.outputs.keys()):
            if isinstance(given[name], Tensor):
                same = torch.equal(bits(given[name]), bits(values[name]))
                require(same, f"it changes its input {name}, and no output has that name")
        return [result.to(dtype) for result, dtype in pairs]

    def as_stated(self, results: Sequence[Any], values: Values) -> list[Any]:
        """A solution may return the dtype that the reference does, where another is stated."""
        found = list(results)
        for index, (result, dtype) in enumerate(zip(results, self._stated, strict=False)):
            if isinstance(result, Tensor) and result.dtype != dtype:
                here = {x: y.cpu() if isinstance(y, Tensor) else y for x, y in values.items()}
                self._returned = self._returned or [each.dtype for each in self(here)]
                same = self._returned[index : index + 1] == [result.dtype]
                found[index] = result.to(dtype) if same else result
        return found

    @property
    def _stated(self) -> list[torch.dtype]:
        return [getattr(torch, each.dtype) for each in self.definition.outputs.values()]


def _parameters(run: Callable[..., object], definition: Definition) -> dict[str, Parameter]:
    """The one that takes each input: by name or, if the reference has other names, by place."""
    inputs, every = definition.inputs, inspect.signature(run).parameters.values()
    taken = {x.name: x for x in every if x.kind not in (x.VAR_POSITIONAL, x.VAR_KEYWORD)}
    if any(x.kind is x.VAR_KEYWORD for x in every) and taken.keys() <= inputs.keys():
        required = [name for name, each in inputs.items() if not each.optional]
        return {name: Parameter(name, Parameter.KEYWORD_ONLY) for name in required} | taken
    renamed = len(taken) == len(inputs) and taken.keys() != inputs.keys()
    if renamed or taken.keys().isdisjoint(inputs):
        return dict(zip(inputs, taken.values(), strict=False))
    return {name: each for name, each in taken.items() if name in inputs}


def _copies(values: Values) -> Values:
    return {x: y.clone() if isinstance(y, Tensor) else y for x, y in values.items()}


def _listed(returned: object, definition: Definition) -> list[Any]:
    if isinstance(returned, Mapping):
        return [returned.get(name) for name in definition.outputs]
    return list(returned) if isinstance(returned, tuple | list) else [returned]


def of_solution(solution: Solution, reference: Reference) -> Program:
    """It is called by position: every input and, in destination-passing style, every output."""
    definition, entry = reference.definition, f"{solution.entry_file}::{solution.entry_function}"
    require(solution.entry_file.endswith(".py"), f"its entry point {entry} is not in a .py file")
    home = _unpacked(solution.sources)
    # Its own files come before any others of the same name, as they do for a script.
    sys.path[:0] = [str((home / solution.entry_file).parent), str(home)]
    module = _imported(home, solution.entry_file)
    function: Any = getattr(module, solution.entry_function, None)
    require(callable(function), f"its entry point {entry} is not a function")
    names, takes_outputs = _convention(function, solution, definition)

    def run(values: Values, outputs: Mapping[str, Tensor]) -> Sequence[Any]:
        inputs = [values.get(name, reference.default(name)) for name in names]
        if not takes_outputs:
            return reference.as_stated(_listed(function(*inputs), definition), values)
        buffers = [
            values[x].clone() if x in definition.inputs else outputs[x] for x in definition.outputs
        ]
        function(*inputs, *buffers)
        return buffers

    return run


def _convention(
    function: Callable[..., object], solution: Solution, definition: Definition
) -> tuple[list[str], bool]:
    """The inputs that it takes, and whether the outputs follow. It may omit optional last ones."""
    signature, names = inspect.signature(function), list(definition.inputs)
    own = list(signature.parameters)[: len(names)]
    require(
        own == names or sorted(own) != sorted(names),
        f"it takes ({', '.join(own)}) and is called by position with ({', '.join(names)}), the"
        " order of the definition's `inputs`. Were the file's keys sorted?",
    )
    while True:
        for style in (False, True) if solution.takes_outputs is None else (solution.takes_outputs,):
            with contextlib.suppress(TypeError):
                signature.bind(*names, *list(definition.outputs) * style)
                return names, style
        if not names or not definition.inputs[names.pop()].optional:
            break
    wanted = [*definition.inputs, *list(definition.outputs) * (solution.takes_outputs is not False)]
    raise UsageError(
        f"{solution.entry_function}{signature} should take ({', '.join(wanted)}). Check its"
        " `destination_passing_style`"
    )


def of_flashinfer(definition: Definition) -> Program:
    """The function that the tag `fi_api` names."""
    api = definition.tag("fi_api") or ""
    home, _, name = api.rpartition(".")
    require(
        home.partition(".")[0] == "flashinfer",
        "the definition has no tag `fi_api` to name a function of FlashInfer's; name a solution",
    )
    plain = not any(part[:1].isupper() for part in api.split("."))
    require(plain, f"{api} must plan before it runs, as in the target flashinfer, {NOT_RUN}")
    require(torch.cuda.is_available(), f"its kernel is {api}: {HINT}")
    if version := definition.tag("release"):
        releases.request("flashinfer", version)
    function = releases.load("flashinfer").function(name, home)
    signature = inspect.signature(function)
    in_place = signature.return_annotation in (None, "None")

    def run(values: Values, outputs: Mapping[str, Tensor]) -> Sequence[Any]:
        given = _copies(values) if in_place else values
        arguments = _matched(signature, definition, {**outputs, **given})
        try:
            returned = function(**arguments)
        except (ValueError, NotImplementedError, ImportError) as error:
            raise Unsupported(f"{api} declines the call: {error}") from error
        if returned is not None:
            return _listed(returned, definition)
        first = next(iter(arguments.values()))
        return [arguments.get(y.param or x, first) for x, y in definition.outputs.items()]

    return run


def _matched(signature: inspect.Signature, definition: Definition, values: Values) -> Values:
    """By name and then, for the required parameters that are left, in the order of the inputs."""
    inputs = definition.inputs
    named = {(x in inputs and inputs[x].param) or x: value for x, value in values.items()}
    spare = [
        values[x]
        for x in inputs
        if x in values and (inputs[x].param or x) not in signature.parameters
    ]
    found = {}
    for name, parameter in signature.parameters.items():
        required = parameter.default is _REQUIRED and parameter.kind < parameter.VAR_KEYWORD
        if name in named and (required or name in inputs or name not in definition.outputs):
            found[name] = named[name]
        elif required and spare:
            found[name] = spare.pop(0)
        elif required:
            raise Unsupported(f"FlashInfer's function needs `{name}`, which the definition lacks")
    if spare:
        raise Unsupported("FlashInfer's function does not take all of the definition's inputs")
    return found


def named(function: Callable[..., object], name: str, parameters: Sequence[str]) -> Any:
    """A function of keywords, made to list them as its parameters."""
    listed = [Parameter(each, Parameter.KEYWORD_ONLY) for each in dict.fromkeys(parameters)]
    vars(function)["__signature__"] = inspect.Signature(listed)
    function.__name__ = function.__qualname__ = name
    return function
