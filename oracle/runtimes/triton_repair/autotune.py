"""`triton.autotune` without timings: the first configuration that a GPU would not skip."""

from collections.abc import Callable

from triton.compiler.errors import CompileTimeAssertionFailure
from triton.runtime import Autotuner, Config, JITFunction, interpreter
from triton.runtime.errors import OutOfResources, PTXASError

from oracle.runtimes import compiled

_SKIPPED = (OutOfResources, CompileTimeAssertionFailure, PTXASError)  # as in Triton's own tuner
_stock_run, _stock_prune, _stock_bench = Autotuner.run, Autotuner.prune_configs, Autotuner._bench


def replacements() -> dict[str, Callable[..., object]]:
    return {"run": _run, "prune_configs": _prune, "_bench": _bench}


def _is_interpreted(tuner: Autotuner) -> bool:
    kernel = tuner
    while not isinstance(kernel, JITFunction):
        kernel = kernel.fn
    return isinstance(kernel, interpreter.InterpretedFunction)


def _run(tuner: Autotuner, *args: object, **kwargs: object) -> object:
    if _is_interpreted(tuner):
        tuner.cache.clear()  # the choice must not depend on earlier launches
    return _stock_run(tuner, *args, **kwargs)


def _bench(tuner: Autotuner, *args: object, **kwargs: object) -> list[float]:
    return [0.0] * 3 if _is_interpreted(tuner) else _stock_bench(tuner, *args, **kwargs)


def _prune(tuner: Autotuner, kwargs: dict[str, object]) -> list[Config]:
    """A GPU compiles every configuration, so an error in a later one is raised too."""
    configs = list(_stock_prune(tuner, kwargs))
    if not (configs and _is_interpreted(tuner)):
        return configs
    chosen = next((each for each in configs if _compiles(tuner, each, kwargs)), configs[0])
    constants = {repr(each.kwargs): each for each in configs[configs.index(chosen) :]}
    del constants[repr(chosen.kwargs)]
    with compiled.as_far_as("front end"):
        for each in constants.values():
            _compiles(tuner, each, kwargs)
    return [chosen]


def _compiles(tuner: Autotuner, config: Config, kwargs: dict[str, object]) -> bool:
    if config.pre_hook:
        config.pre_hook(tuner.nargs | kwargs | config.all_kwargs())
    try:
        tuner.fn.run(*tuner.nargs.values(), **kwargs | {"warmup": True}, **config.all_kwargs())
    except _SKIPPED:
        return False
    return True
