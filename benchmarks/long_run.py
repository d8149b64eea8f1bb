"""The memory of a long search: python benchmarks/long_run.py [DURATION] [TARGET].

It prints the median and the peak of each sixth of the run, for the engine and for all processes.
"""

import contextlib
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

PARTS = 6
PLAIN = f"{Path(__file__).with_name('plain_attention.py')}:attend"


def megabytes(process: psutil.Process) -> float:
    """Its proportional share of resident memory, so that forks are not counted twice."""
    with contextlib.suppress(psutil.Error):
        return process.memory_full_info().pss / 1e6
    return 0


def main(duration: str = "1h", target: str = PLAIN) -> int:
    samples = []
    with tempfile.TemporaryDirectory() as out:
        flags = [
            "--target",
            target,
            "--effort",
            "quick",
            "--time",
            duration,
            "-j",
            "1",
            "--out",
            out,
        ]
        with subprocess.Popen([sys.executable, "-m", "oracle", "check", *flags]) as check:
            engine = psutil.Process(check.pid)
            while check.poll() is None:
                own = megabytes(engine)
                samples.append((own, own + sum(map(megabytes, engine.children(recursive=True)))))
                time.sleep(2)
    for part in range(PARTS):
        own, total = zip(
            *samples[part * len(samples) // PARTS : (part + 1) * len(samples) // PARTS], strict=True
        )
        print(
            f"part {part + 1}: engine {statistics.median(own):.0f} MB,"
            f" all {statistics.median(total):.0f} MB (peak {max(total):.0f})"
        )
    return check.returncode


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
