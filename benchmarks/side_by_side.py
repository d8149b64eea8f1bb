"""One check in this checkout and in another: `python benchmarks/side_by_side.py OTHER [--gpu]`.

On a CPU it is plain torch attention with two jobs, and with `--gpu` vLLM's attention with the
default number. Each run is a standard check in a new process, with empty compile caches and without
the sanitizer. Without OTHER, only this checkout runs.
"""

import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

HERE = Path(__file__).absolute().parents[1]
CPU = ["--target", f"{HERE}/benchmarks/plain_attention.py:attend", "--jobs", "2"]
GPU = ["--target", "vllm@0.35.0:paged_attention", "--require-hardware"]


def cpu_seconds() -> float:
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])


def measure(checkout: Path, flags: list[str]) -> str:
    with tempfile.TemporaryDirectory() as folder:
        caches = {"TRITON_CACHE_DIR": f"{folder}/triton", "CUDA_CACHE_PATH": f"{folder}/cuda"}
        where = {"cwd": folder, "env": os.environ | caches | {"PYTHONPATH": str(checkout)}}
        command = [sys.executable, "-m", "oracle", "check"]
        if b"--no-sanitize" in subprocess.check_output([*command, "--help"], **where):
            flags = [*flags, "--no-sanitize"]
        started, used = time.monotonic(), cpu_seconds()
        subprocess.run([*command, *flags, "--out", "out"], stdout=sys.stderr, **where)
        seconds, used = time.monotonic() - started, cpu_seconds() - used
        (kernel,) = json.loads(Path(folder, "out/report.json").read_text())["kernels"]
    found = f"{kernel['verdict']} | {kernel['cases']:,} | {len(kernel['findings'])}"
    return f"{found} | {seconds:.1f} | {used:.0f}"


if __name__ == "__main__":
    others = [Path(word).absolute() for word in sys.argv[1:] if word != "--gpu"]
    print("| Checkout | Verdict | Cases | Findings | Seconds | CPU seconds |")
    print("|---|---|---|---|---|---|")
    for checkout in (HERE, *others):
        print(
            f"| {checkout} | {measure(checkout, GPU if '--gpu' in sys.argv else CPU)} |", flush=True
        )
