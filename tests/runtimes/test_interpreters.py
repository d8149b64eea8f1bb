"""What `prepare` does to a process, and what it leaves alone."""

import importlib.util

import pytest


def needs(module):
    return pytest.mark.skipif(importlib.util.find_spec(module) is None, reason=f"needs {module}")


def test_preparing_imports_no_framework(python):
    printed = python("""
        import os, sys
        from oracle.runtimes import interpreters

        interpreters.prepare(True, print)
        with interpreters.watch({}):
            print(sorted({"triton", "jax", "torch"} & set(sys.modules)))
        print(*map(os.environ.get, ["TRITON_INTERPRET", "XLA_PYTHON_CLIENT_PREALLOCATE"]))
    """)
    assert printed.splitlines() == ["[]", "1 false"]


@needs("triton")
@pytest.mark.parametrize("before_import", [True, False])
def test_an_interpreter_that_the_target_switches_on_is_noticed_and_repaired(python, before_import):
    printed = python(f"""
        import os, torch
        from oracle.runtimes import interpreters

        interpreters.prepare(False, lambda: print("launch"))
        if {before_import}:
            os.environ["TRITON_INTERPRET"] = "1"
        import triton, triton.language as tl
        os.environ["TRITON_INTERPRET"] = "1"

        @triton.jit
        def total(x):
            tl.store(x, tl.sum(tl.load(x + tl.arange(0, 2))))

        x = torch.tensor([1.5, 2.0], dtype=torch.bfloat16)
        total[(1,)](x)
        total[(1,)](x)
        print(x[0].item())
    """)
    assert printed.split() == ["launch", "launch", "5.5"]


@needs("triton")
@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        ("del interpreter.InterpreterBuilder.binary_op", "binary_op"),
        ("interpreter.InterpreterBuilder.create_fadd = lambda self, a, b: a", "differs from torch"),
    ],
)
def test_an_interpreter_beyond_repair_is_refused_where_a_kernel_is_defined(python, damage, cause):
    printed = python(f"""
        from oracle.declare import UsageError
        from oracle.runtimes import interpreters

        interpreters.prepare(True, print)
        import triton
        from triton.runtime import interpreter
        {damage}

        try:
            @triton.jit
            def nothing():
                pass
        except UsageError as error:
            print(str(error).replace(triton.__version__, "VERSION", 1))
    """)
    assert "Triton VERSION" in printed
    assert cause in printed
    assert "pip install" in printed


@needs("jax")
def test_pallas_calls_that_the_target_interprets_are_noticed_even_under_jit(python):
    printed = python("""
        from oracle.runtimes import interpreters

        launches = []
        interpreters.prepare(False, lambda: launches.append(1))
        import jax, jax.numpy as jnp
        from jax.experimental import pallas as pl
        from jax.experimental.pallas import tpu as pltpu

        def copy(source, target):
            target[...] = source[...]

        def noticed(call):
            launches.clear()
            jax.block_until_ready(call(x))
            jax.effects_barrier()
            return bool(launches)

        x = jnp.ones((8, 128))
        shape = jax.ShapeDtypeStruct(x.shape, x.dtype)
        jitted = jax.jit(pl.pallas_call(copy, shape, interpret=True))
        print(noticed(jitted), noticed(jitted))
        with pltpu.force_tpu_interpret_mode():
            print(noticed(pl.pallas_call(copy, shape)))
        print(noticed(lambda x: jax.eval_shape(pl.pallas_call(copy, shape), x)))
    """)
    assert printed.split() == ["True", "True", "True", "False"]
