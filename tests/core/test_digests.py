"""The digest of an op's checks follows what draws and judges its cases, and nothing else."""

import inspect
import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from oracle.core import digests, registry, syntax
from oracle.declare import COLLECTIVES

# What versions of Python parse differently: f-strings, and nodes that have gained fields.
SAMPLE = """
class A(B, x=1):
    def f(self, a, /, b=u"é", *c, d, e=None, **g) -> int:
        return f"{a!r:>{b}}{d:{e}.{b}f} {{x}} " "y" f"{c=}{a:}" f"", {**g, 1: 2.5}, ..., b"z"[1:]
"""
CODE = '''
"""Words."""
from oracle.ops.a.explain import why
def bound(x):
    """More words."""
    return 2 * x  # a comment
WRONG = Mistake("halved", "It is halved.", lambda x: x / 2)
'''


def test_the_syntax_is_spelt_alike_on_every_python():
    assert digests.of_bytes(syntax.parsed(SAMPLE).code.encode()) == "b4342d061df8b1f2"


@pytest.mark.parametrize(
    ("old", "new", "same"),
    [
        ("More words", "Others", True),
        ("# a comment", "\n\n", True),
        ("It is halved", "Half is lost", True),
        ("import why", "import why, how", True),
        ("2 * x", "3 * x", False),
        ("2 * x", "2.0 * x", False),
        ("2 * x", "2 + x", False),
        ('"halved"', '"lost"', False),
        ("x / 2", "x / 4", False),
    ],
)
def test_only_words_may_change(old, new, same):
    assert (syntax.parsed(CODE).code == syntax.parsed(CODE.replace(old, new)).code) == same


def test_every_op_and_scenario_has_its_own_code_in_its_digest():
    assert not digests.op_modules("no such op")
    for name, op in registry.ops().items():
        modules = digests.op_modules(name)
        assert any(path.is_relative_to(digests.PACKAGE / "ops") for path in modules), name
        classes = op.__mro__ if inspect.isclass(op) else ()
        homes = [each.__module__ for each in classes if each.__module__.startswith("oracle.ops")]
        assert {Path(sys.modules[each].__file__) for each in homes} <= modules, name
    for name in ("serving", *COLLECTIVES):
        assert digests.PACKAGE / "scenarios/run.py" in digests.op_modules(name)


def test_the_bound_and_the_probes_of_an_op_are_in_its_digest():
    for name, op in registry.ops().items():
        if not (each := getattr(op, "definition", None)):
            continue
        pieces = [each.reference, each.derived_bound, *each.probes.values()]
        files = {Path(inspect.getfile(piece)) for piece in pieces if inspect.isfunction(piece)}
        assert files <= digests.op_modules(name), name


def test_no_module_that_draws_or_judges_cases_is_left_out_of_every_digest():
    """A module that imports its op, and that the op does not import, would be."""
    others = {"__init__", "mistakes", "one_kind", "picture", "recorded", "workloads"}
    digested = set().union(*map(digests.op_modules, registry.ops()))
    left_out = set(digests.PACKAGE.glob("ops/**/*.py")) - digested
    names = (path.relative_to(digests.PACKAGE) for path in left_out if path.stem not in others)
    assert not [name for name in names if "explain" not in str(name)]


def test_a_new_op_or_explanation_leaves_the_others_fresh_and_no_torch_is_needed(tmp_path):
    copy = tmp_path / "oracle"
    shutil.copytree(digests.PACKAGE, copy, ignore=shutil.ignore_patterns("__pycache__"))
    ask = (
        "import json, sys; from oracle.core.digests import *; assert 'torch' not in sys.modules;"
        "print(json.dumps([of_checks(), of_op('rope'), of_op('merge_states')]))"
    )

    def now():
        return json.loads(subprocess.check_output([sys.executable, "-c", ask], cwd=tmp_path))

    def add(path, line="\nMORE = 1\n"):
        with path.open("a") as file:
            file.write(line)

    before = now()
    add(copy / "ops/new.py", "class New:\n    name = 'new'\n")
    add(copy / "reference/__init__.py", "from oracle.ops.new import New\n")
    for path in [*copy.glob("**/explain.py"), *copy.glob("**/explain/*.py")]:
        add(path)
    add(copy / "reference/rotary.py")
    after = now()
    assert [a == b for a, b in zip(before, after, strict=True)] == [True, False, True]
    add(copy / "core/compare.py")
    assert now()[0] != before[0]
