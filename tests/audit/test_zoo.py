"""The zoo covers what it claims to, and its hooks work as described."""

import inspect
import re
from pathlib import Path

import pytest
import torch

from oracle.core import registry
from oracle.declare import declaration
from oracle.tools import zoo
from oracle.tools.zoo import ENTRIES, KINDS, slips
from oracle.tools.zoo.entry import Plain

FAULTS = [entry for entry in ENTRIES.values() if entry.kind]
HONEST = [entry for entry in ENTRIES.values() if not entry.kind]


def _double(s):
    s.twice = 2 * s.x
    return s.twice


DOUBLE = Plain("rms_norm", _double, "x")


def test_every_kind_and_every_op_has_faults_and_every_op_an_honest_kernel():
    assert {entry.kind for entry in FAULTS} == set(KINDS)
    assert {entry.plain.op for entry in FAULTS} == set(registry.ops())
    assert {entry.plain.op for entry in HONEST} == set(registry.ops())


def test_every_entry_is_a_target_that_its_op_accepts():
    for name in ENTRIES:
        assert registry.bind(declaration(getattr(zoo, name)), "cpu").kernel.wants


def test_the_honest_kernels_name_every_feature():
    kernels = [declaration(getattr(zoo, entry.name)) for entry in HONEST]
    for op in ("paged_attention", "cache_write", "qk_norm"):
        bound = [registry.bind(kernel, "cpu") for kernel in kernels if kernel.op == op]
        assert not set.intersection(*(set(each.untested()) for each in bound))


def test_every_hook_names_a_step():
    bodies = {inspect.getmodule(entry.plain.body) for entry in ENTRIES.values()}
    source = "".join(map(inspect.getsource, bodies))
    steps = {"start", "result", "done", "keep", *re.findall(r"\bs\.(\w+)", source)}
    for entry in ENTRIES.values():
        assert set(entry.hooks) <= steps, entry.name
        assert entry.hooks or not entry.kind, entry.name


def test_the_zoo_shares_no_code_with_the_oracle():
    for path in Path(zoo.__file__).parent.rglob("*.py"):
        imported = re.findall(r"^\s*(?:from|import) (oracle\S*)", path.read_text(), re.MULTILINE)
        allowed = "oracle.tools.zoo", "oracle.declare", "oracle.runtimes"  # as for any target
        assert all(name.startswith(allowed) for name in imported)


def test_a_hook_replaces_its_step_only_when_its_condition_holds():
    kernel = DOUBLE.function({"twice": lambda s: s.twice + 1}, when=lambda s: s.x > 5)
    assert [kernel(x=5), kernel(x=6)] == [10, 13]
    assert DOUBLE.function({"x": 1})(x=5) == 2


def test_a_kept_step_comes_back_only_for_the_same_shapes():
    kernel = DOUBLE.function(slips.remembered("twice"))
    calls = [[1], [2], [3, 4]]
    assert [kernel(x=torch.tensor(x)).tolist() for x in calls] == [[2], [2], [6, 8]]


def test_a_race_strikes_at_its_rate_and_the_same_way_in_each_copy():
    def calls():
        kernel = DOUBLE.function({"twice": 0}, slips.chance(0.1), seed="race")
        return [kernel(x=1) for _ in range(1000)]

    assert calls() == calls()
    assert 70 < calls().count(0) < 130


def test_a_name_cannot_be_used_twice():
    with pytest.raises(ValueError, match="two kernels named rope"):
        DOUBLE.honest("rope")
