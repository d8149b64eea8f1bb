"""What a check costs: `python benchmarks/cost.py` on a CPU, and with `--gpu` on a GPU.

Each row is one run of the command in a new process, start-up included, with an empty Triton cache.
Memory is sampled ten times a second over the command and all its workers.
"""

import contextlib
import json
import os
import sys
import tempfile
import time
from pathlib import Path

import psutil

PLAIN = Path(__file__).with_name("plain_attention.py")
CPU = {
    "plain torch attention, standard": ["--target", f"{PLAIN}:attend"],
    "a gross fault, to its finding": ["--target", f"{PLAIN}:unscaled", "--fail-fast"],
    "`pallas` interpreted, standard": ["--target", "pallas"],
}
GPU = {"`triton` attention, standard": ["--target", "triton:paged_attention", "--require-hardware"]}


def resident(process: psutil.Process) -> tuple[int, int]:
    """Bytes in the process and its descendants, with shared pages once and once for each."""
    shared_once = summed = 0
    with contextlib.suppress(psutil.Error):
        for each in [process, *process.children(recursive=True)]:
            rollup = Path(f"/proc/{each.pid}/smaps_rollup")
            with contextlib.suppress(OSError, KeyError):
                sizes = {
                    line.split()[0]: line.split()[1] for line in rollup.read_text().splitlines()
                }
                shared_once += 1024 * int(sizes["Pss:"])
                summed += 1024 * int(sizes["Rss:"])
    return shared_once, summed


def measure(flags: list[str], memory: bool) -> str:
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "oracle", "check", *flags, "--out", folder]
        environment = {**os.environ, "TRITON_CACHE_DIR": f"{folder}/triton"}
        started, samples = time.monotonic(), [(0, 0)]
        process = psutil.Popen(command, env=environment, stdout=sys.stderr)
        while process.poll() is None:
            samples += [resident(process)] if memory else []
            time.sleep(0.1)
        seconds = time.monotonic() - started
        kernels = json.loads(Path(folder, "report.json").read_text())["kernels"]
    verdicts = ", ".join(sorted({kernel["verdict"] for kernel in kernels}))
    cases = sum(kernel["cases"] for kernel in kernels)
    peaks = [f"{max(peak) / 1e9:.2f}" if memory else "-" for peak in zip(*samples, strict=True)]
    return f"{verdicts} | {cases:,} | {seconds:.0f} | {' | '.join(peaks)}"


if __name__ == "__main__":
    on_gpu = "--gpu" in sys.argv
    rows = {name: measure(flags, not on_gpu) for name, flags in (GPU if on_gpu else CPU).items()}
    print("| Run | Verdict | Cases | Seconds | Peak GB | Peak GB, summing each process's RSS |")
    print("|---|---|---|---|---|---|")
    for name, row in rows.items():
        print(f"| {name} | {row} |")
