"""`oracle bisect` names the right release or commit, and never a skipped one."""

import itertools
import subprocess
import sys

import pytest

from oracle.declare import UsageError
from oracle.runtimes import wheels
from oracle.tools.bisect import releases
from tests.report.sample import command

STATES = {"p": "passes", "f": "fails", "s": "skipped"}


def changes(history, origin=None):
    """Each letter is a release. It gives the changes, and the releases that were tried."""
    names, tried = [str(n) for n in range(len(history))], set()

    def judge(name):
        tried.add(name)
        return STATES[history[int(name)]]

    return list(releases.changes(names, origin and str(origin), judge)), tried


@pytest.mark.parametrize(
    ("history", "origin", "expected"),
    [
        (
            "ppffffpp",
            3,
            ["began to fail in 2. It passes in 1", "ceased to fail in 6. It fails in 5"],
        ),
        ("fffppppppps", None, ["ceased to fail in 3. It fails in 2"]),
        ("ffsspp", 1, ["ceased to fail in one of 2, 3, 4. It fails in 1"]),
        ("ssssssssspffffffffffffffffffff", 29, ["began to fail in 10. It passes in 9"]),
        ("sffff", 2, []),
        ("sss", 1, []),
    ],
)
def test_the_nearest_changes_are_named(history, origin, expected):
    assert list(map(str, changes(history, origin)[0])) == [f"The case {x}." for x in expected]


def test_a_change_is_found_wherever_it_lies_and_whatever_is_skipped():
    for fix, skips in itertools.product(range(2, 9), itertools.combinations(range(2, 8), 3)):
        history = ["s" if n in skips else "fp"[n >= fix] for n in range(9)]
        (change,), _ = changes(history, 1)
        assert history[int(change.before)] == "f"
        assert [history[int(x)] for x in change.suspects] == [*"s" * len(change.suspects[1:]), "p"]
        assert str(fix) in change.suspects


def test_few_releases_are_downloaded():
    _, tried = changes("f" * 41 + "p" * 23)
    assert len(tried) <= 12


def test_releases_come_from_pips_index_in_order(tmp_path, monkeypatch):
    for version in ("0.10.0", "0.9.1", "0.9.0", "0.11.0rc1"):
        (tmp_path / f"vllm-{version}-py3-none-any.whl").touch()
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.setenv("PIP_FIND_LINKS", str(tmp_path))
    assert releases.released("vllm", "0.9.1", None) == ["0.9.1", "0.10.0"]
    monkeypatch.setattr(wheels, "versions", lambda name: ["1.0", "2.0"])
    with pytest.raises(UsageError, match="under two releases"):
        releases.released("vllm", "1.5", None)
    with pytest.raises(UsageError, match="such as"):
        releases.released("vllm", "main", None)
    with pytest.raises(UsageError, match="give --checkout"):
        releases.released("mine.py", None, None)


ADAPTER = """
import oracle
from norms import rms

oracle_rms = oracle.kernel("rms_norm")(lambda x, weight, eps: rms(x, eps) * weight)
"""
NORM = "def rms(x, eps):\n    return x * (x.float().square().mean(1, True) + {}).rsqrt().to(x)\n"
CASE = """{"format": 1, "op": "rms_norm", "dtype": "bfloat16", "seed": 1, "tokens": 1,
"head_size": 8, "probe": "normal", "exponents": [-9, -9], "eps": 0.0009765625}"""


def test_the_fixing_commit_is_named_and_the_checkout_is_left_alone(tmp_path):
    def git(*arguments):
        command = ["git", "-c", "user.name=a", "-c", "user.email=a@example.com", *arguments]
        return subprocess.run(command, cwd=tmp_path, check=True, capture_output=True).stdout

    git("init")
    for subject, eps in [("one", "0"), ("mended", "eps"), ("broken", "("), ("four", "eps")]:
        (tmp_path / "norms.py").write_text(NORM.format(eps))
        git("add", "norms.py")
        git("commit", "-m", subject)
    (tmp_path / "norms.py").write_text("unsaved work")
    (tmp_path / "adapter.py").write_text(ADAPTER)
    (tmp_path / "case.json").write_text(CASE)
    before = git("status")
    flags = ["case.json", "-t", "adapter.py", "--checkout", ".", "--first", "HEAD~3"]
    done = subprocess.run(
        [sys.executable, "-m", "oracle", "bisect", *flags],
        cwd=tmp_path, capture_output=True, text=True,
    )  # fmt: skip
    assert done.returncode == 0, done.stdout + done.stderr
    assert "skipped: " in done.stdout
    assert done.stdout.splitlines()[-1].startswith("The case ceased to fail in ")
    assert done.stdout.endswith(" mended\n")
    assert (git("status"), (tmp_path / "norms.py").read_text()) == (before, "unsaved work")


@pytest.mark.parametrize("flags", ["", "--no-such-flag", "--timeout soon", "--timeout -1"])
def test_bad_input_to_a_step_stops_git(flags):
    assert command("bisect", "missing.json", *flags.split(), "--step", "began") == 128
    assert command("bisect", "missing.json", *flags.split(), "--step=began") == 128
    assert command("bisect", "missing.json", *flags.split()) == 2
