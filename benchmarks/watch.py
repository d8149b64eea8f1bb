"""From a save to a saved failure's verdict under `--watch`: `python benchmarks/watch.py`.

A copy of examples/paged_decode_bug.py is searched to its first finding. It is then mended and
broken again in turn, each time with new text, so that no compiler's cache has it. Each save
interrupts the search that the one before it began. Further words are flags of the check.
"""

import signal
import statistics
import subprocess
import sys
import tempfile
import time
import uuid
from collections.abc import Iterable
from pathlib import Path

EXAMPLE = Path(__file__).parents[1] / "examples" / "paged_decode_bug.py"
BUG = "PAGE - 1)  # the bug"
SAVES = 6


def until(lines: Iterable[str], words: str) -> str:
    return next(line for line in lines if words in line).strip()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        target, source = Path(folder, EXAMPLE.name), EXAMPLE.read_text()
        target.write_text(source)
        command = [sys.executable, "-m", "oracle", "check", "--watch", "--target", target.name]
        command += sys.argv[1:]
        with subprocess.Popen(command, cwd=folder, stdout=subprocess.PIPE, text=True) as process:
            assert process.stdout
            until(process.stdout, "Replay:")
            delays = []
            for save in range(SAVES):
                limit = "PAGE - 1" if save % 2 else "PAGE"
                started = time.monotonic()
                target.write_text(source.replace(BUG, f"{limit})  # {uuid.uuid4()}"))
                verdict = until(process.stdout, "a saved failure")
                delays.append(time.monotonic() - started)
                print(f"{delays[-1]:.2f} s  {verdict}", flush=True)
                time.sleep(1)
            process.send_signal(signal.SIGINT)
            process.communicate()
    print(f"median {statistics.median(delays):.2f} s, longest {max(delays):.2f} s")
