"""What a check costs: `python benchmarks/cost.py` on a CPU, and with `--gpu` on a GPU.

`--ops` measures a plain kernel of each op besides attention. Any other word picks rows by name.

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
# One plain torch kernel of the zoo for each further op.
ZOO = """delta_chunks_of_64 delta_stepwise conv_rounded_products ssm_chunks_of_256 top_k indexer
masks_online_64 sparse_mla narrow_v nvfp4_write token_scales_attention rotated_attention
mrope_in_the_dtype norm_rope_rounds_once gated_norm_every_rounding layer_norm_of_torch
merge_many_online slot_mapping key_slots"""
OPS = {f"`{name}`, standard": ["--target", f"oracle.tools.zoo:{name}"] for name in ZOO.split()}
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
    runs = GPU if on_gpu else OPS if "--ops" in sys.argv else CPU
    print("| Run | Verdict | Cases | Seconds | Peak GB | Peak GB, summing each process's RSS |")
    print("|---|---|---|---|---|---|")
    for name, flags in runs.items():
        if all(word in name for word in sys.argv[1:] if not word.startswith("--")):
            print(f"| {name} | {measure(flags, not on_gpu)} |", flush=True)
