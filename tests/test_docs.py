"""Each `oracle` and `pytest` command of the manual runs as written, in the order of its page.

Only the amount of work is cut: every effort is a few cases, and a large target runs one op.
"""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import oracle
from tests.skips import NO_NVRTC

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
OTHERS = [ROOT / "reports/README.md", ROOT / "CHANGELOG.md"]
TUTORIAL = ROOT / "docs/defining-an-op.md"
# What the tutorial leaves to its reader: some imports, and a float32 kernel for each op.
IMPORTS = """
import math
from typing import NamedTuple
import torch
from jaxtyping import Int32, Int64
"""
KERNELS = """
def my_launcher(x, weight, eps):
    return scaled_norm(x.float(), weight, eps).to(x.dtype)

@oracle.kernel(entropy)
def my_entropy(p):
    return entropy(p)

@oracle.kernel(largest)
def my_largest(scores, k):
    return scores.argsort(descending=True)[:, :k]

@oracle.kernel(sequence_sums)
def my_sums(x, starts):
    return sequence_sums(x.float(), starts).to(x.dtype)

@oracle.kernel(moving_average)
def my_average(x, state, slot, decay):
    state[slot] = new = decay * state[slot] + x
    return new.to(x.dtype), state
"""
MINE = """
import oracle
from tests import support

SIZES = {"dtypes": ["bfloat16"], "head_sizes": [64], "heads": [(2, 1)], "page_sizes": [16]}

@oracle.kernel("cache_write", **SIZES)
def write(key, value, k_cache, v_cache, slots):
    support.write(key, value, k_cache, v_cache, slots)

@oracle.kernel("paged_attention", **SIZES)
def attend(q, k_cache, v_cache, block_table, seq_lens, query_start):
    return support.paged(q, k_cache, v_cache, block_table, seq_lens, query_start)[0]
"""
CONFIG = """{"num_hidden_layers": 2, "num_attention_heads": 8, "hidden_size": 1024,
"max_position_embeddings": 4096}"""
# What is added to a command that matches.
LESS = {
    r"(check|bench) --target triton\s*$": "--op qk_norm",
    r"check --target (vllm|sglang)": "--op merge_states",
    r"check --target (pallas|torch) ?(--|$)": "--op qk_norm",
    r"check --target (openvino|lmdeploy)": "--op copy_pages",
    r"check --target tpu-inference": "--op tpu_page_bytes",
    r"audit( --ci)?\s*$": "--only window_one_long",
}
# What must be said by a command that does not exit with 0, on a machine without a GPU.
REFUSALS = {
    "paged_decode_bug": (1, "The last key of a full page is not attended."),
    "zoo:window_one_long": (1, "FAIL"),
    "--sanitize": (3, "compute-sanitizer needs a kernel that runs on an NVIDIA GPU"),
    "bench --target triton": (3, "interpreted"),
}
# These take minutes, make an environment of gigabytes, or repeat a step of .ci/run.
SLOW = (
    r"-env\.sh|oracle audit|--model HuggingFaceTB|--inputs captures"
    r"|check --target (jax|vllm|sglang|lmdeploy|fla@|pallas|torch|openvino|triton$)"
)


def commands(page):
    text = re.sub(r"```(text|python|toml)\n.*?```", "", page.read_text(), flags=re.DOTALL)
    code = re.findall(r"^(?:    |\$ )?((?:oracle|pytest) [-a-z].*)", text, re.MULTILINE)
    return [re.sub(r"\s+#.*", "", line) for line in code]


@pytest.fixture
def folder(tmp_path):
    """A clone, with the files that the manual asks its reader to bring."""
    for name in ("ci", "examples", "tests", "reports/h100"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).symlink_to(ROOT / name)
    (tmp_path / "mine.py").write_text(MINE)
    (tmp_path / "config.json").write_text(CONFIG)
    return tmp_path


def run(command, folder):
    if "--target cuda" in command:
        pytest.importorskip("cuda.bindings", reason=NO_NVRTC)
    less = next((more for each, more in LESS.items() if re.search(each, command)), "")
    less += " --ignore tests" if command.startswith("pytest") else ""
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    modules = os.pathsep.join([str(folder), str(ROOT / "tests/few_cases")])
    environment = {"PATH": path, "PYTHONPATH": modules, "CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run(
        f"{command} {less}".replace("~/", f"{folder}/"),
        shell=True,
        cwd=folder,
        env=os.environ | environment,
        capture_output=True,
        text=True,
    )
    code, words = next((want for each, want in REFUSALS.items() if each in command), (0, ""))
    assert (done.returncode, words in done.stdout) == (code, True), (
        command,
        done.stdout,
        done.stderr,
    )


def pages(slow):
    found = {
        page: [c for c in commands(page) if bool(re.search(SLOW, c)) == slow] for page in PAGES
    }
    return [pytest.param(page, lines, id=page.stem) for page, lines in found.items() if lines]


@pytest.mark.parametrize(("page", "lines"), pages(slow=False))
def test_the_commands_of_a_page_run(page, lines, folder):
    for block in re.findall(r"```toml\n(.*?)```", page.read_text(), re.DOTALL)[:1]:
        (folder / "matrix.toml").write_text(block)
    for command in lines:
        run(command, folder)


@pytest.mark.skipif("ORACLE_SLOW" not in os.environ, reason="takes minutes; set ORACLE_SLOW=1")
@pytest.mark.parametrize(("page", "lines"), pages(slow=True))
def test_the_slow_commands_of_a_page_run(page, lines, folder):
    for command in lines:
        run(command, folder)


def test_the_ops_of_the_tutorial_pass_their_own_references(tmp_path):
    blocks = re.findall(r"```python\n(.*?)```", TUTORIAL.read_text(), re.DOTALL)
    (tmp_path / "tutorial.py").write_text("\n\n".join([IMPORTS, *blocks, KERNELS]))
    report = oracle.check(tmp_path / "tutorial.py", effort="quick", shard="1/8", jobs=1)
    assert report.passed, [(each.name, each.reason, each.findings) for each in report.kernels]
    defined = re.findall(r"@oracle\.op.*\ndef (\w+)", "".join(blocks))
    assert sorted(each.op for each in report.kernels) == sorted(defined)


def test_the_readme_lists_every_page():
    links = re.findall(r"\]\((docs/[^)#]+\.md)\)", PAGES[0].read_text().partition("## Manual")[2])
    assert {ROOT / link for link in links} == set(PAGES[1:])


@pytest.mark.parametrize("page", [*PAGES, *OTHERS], ids=lambda page: page.stem)
def test_each_link_leads_to_a_file_and_a_heading(page):
    for link in re.findall(r"\]\((?!https?:)([^)\s]+)\)", page.read_text()):
        name, _, anchor = link.partition("#")
        file = page.parent / name if name else page
        assert file.exists(), link
        if anchor:
            headings = re.findall(r"^#+ (.*)", file.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]
