"""Each script in reports/defects shows its defect, or says that it cannot run here.

`make defects` runs this with pytest. A process that has imported torch forks for each script.
"""

import ast
import multiprocessing
import re
from pathlib import Path

import pytest
import torch

FOLDER = Path(__file__).parents[1] / "reports/defects"
SCRIPTS = sorted(FOLDER.glob("[a-z]*.py"))
SHOWN, NOT_RUN = 1, 2
RELEASES = ("vllm", "sglang", "lmdeploy", "tpu-inference", "openvino")
LAST_SEEN = {"vllm_int4_one_sided_row": "0.35.0"}  # of the defects that a later release mends
# The scripts that need a GPU or another environment, and how each must end without it.
ELSEWHERE = {
    "flashinfer_": "No module named 'flashinfer'",
    "ipex_": "No module named 'intel_extension_for_pytorch'",
    "lmdeploy_keys_overread": "Block pointers have been removed",
    "lmdeploy_turbo_quant_keys": "CUDA|NVIDIA",
    "sglang_(shared_fp8_cache|delta_no_decay|top_k_crowded)": "CUDA|NVIDIA",
    "torch_flex_decoding_big_cache|torch_flex_offset_wrap": "CUDA|NVIDIA",
    r"vllm_(dcp_three|delta_many|flash_split|kimi_conv|\w+_long_step)": "CUDA|NVIDIA",
}
if not torch.backends.cpu.get_cpu_capability().startswith("AVX512"):
    ELSEWHERE["openvino_bfloat16_tail_products"] = "expect kvcache type f32"

forks = multiprocessing.get_context("forkserver")
forks.set_forkserver_preload(["torch", "pytest"])
each_script = pytest.mark.parametrize("script", SCRIPTS, ids=lambda script: script.stem)
# This file is no module that a fork could import, so it is sent as text.
AS_PYTHON_RUNS_IT = """
import os, runpy, sys
for stream in (1, 2):
    os.dup2(os.open(log, os.O_WRONLY | os.O_APPEND | os.O_CREAT), stream)
os.environ.update(variables)
sys.argv, sys.path[:0] = arguments, path
try:
    runpy.run_path(sys.argv[0], run_name="__main__")
except Exception:
    sys.excepthook(*sys.exc_info())
    sys.exit(1)
"""


def run(script, releases, log):
    given = {"arguments": [str(script), *releases], "path": [str(FOLDER), *releases]}
    given["variables"] = {"CUDA_VISIBLE_DEVICES": "", "JAX_PLATFORMS": "cpu"}
    child = forks.Process(target=exec, args=(AS_PYTHON_RUNS_IT, given | {"log": str(log)}))
    child.start()
    child.join(300)
    child.kill()
    return child.exitcode, log.read_text()


@each_script
def test_a_script_shows_its_defect_or_says_why_it_cannot(script, release, tmp_path):
    engines = [each for each in RELEASES if script.name.startswith(each.replace("-", "_"))]
    folders = [str(release(each, LAST_SEEN.get(script.stem))) for each in engines]
    status, printed = run(script, folders, tmp_path / "log")
    lacking = [words for name, words in ELSEWHERE.items() if re.match(name, script.stem)]
    if lacking:
        assert status == NOT_RUN and re.search(lacking[0], printed), printed
    else:
        assert status == SHOWN and "and should be" in printed, printed


@each_script
def test_a_script_imports_the_verdict_first_and_only_what_its_helpers_have(script):
    imports = [x for x in parsed(script) if isinstance(x, ast.Import | ast.ImportFrom)]
    assert ast.unparse(imports[0]) == "from _verdict import verdict"
    for each in imports:
        if getattr(each, "module", "").startswith("_"):
            helper = ast.unparse(parsed(FOLDER / f"{each.module}.py"))
            for name in each.names:
                assert re.search(rf"^(def )?{name.name}\b", helper, re.MULTILINE), name.name


def parsed(file):
    return ast.parse(file.read_text()).body
