# mypy: ignore-errors
"""Holds Triton's autotuners to the configurations of a finding."""


def pin_autotuners(pinned):
    """A tuner that no longer has its configuration takes its first."""
    from triton.runtime import Autotuner

    tuned = set()

    def label(tuner, config):
        values = ", ".join(f"{name}={value}" for name, value in config.all_kwargs().items())
        return f"{tuner.base_fn.__name__}({values})"

    def run(tuner, *args, **kwargs):
        tuner.nargs = dict(zip(tuner.arg_names, args, strict=False))
        offered = tuner.prune_configs(kwargs) if tuner.configs[1:] else tuner.configs
        config = tuner.best_config = min(offered, key=lambda x: label(tuner, x) not in pinned)
        named = tuner.nargs | kwargs | config.all_kwargs()
        prepare = config.pre_hook or (lambda _: None)
        if "after benchmarking" in pinned and offered[1:] and tuner not in tuned:
            tuned.add(tuner)
            prepare(named)
            tuner.pre_hook(named)
            tuner.fn.run(*args, **kwargs, **config.all_kwargs())
            tuner.post_hook(named, exception=None)
            tuner.pre_hook(named, reset_only=True)
        prepare(named)
        return tuner.fn.run(*args, **kwargs, **config.all_kwargs())

    Autotuner.run = run
