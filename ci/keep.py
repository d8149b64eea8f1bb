"""Copy a run of `oracle check` to where it is kept, without its scripts and this machine's paths.

    python ci/keep.py reports/latest reports/cpu/vllm-0.36/rope

Run it in the environment that made the run. It replaces the folder's report, and leaves earlier
cases of other names, since ci/known.toml may name them.
"""

import json
import sys
import sysconfig
from pathlib import Path

from oracle.runtimes.releases import cache_folder

ROOT = Path(__file__).resolve().parents[1]
PLACES = (Path(sysconfig.get_path("purelib")).parent, cache_folder() / "releases", ROOT)


def without_places(text: str) -> str:
    for place in PLACES:
        text = text.replace(f"{place}/", "")
    return text


def keep(run: Path, folder: Path) -> None:
    report = json.loads(without_places((run / "report.json").read_text()))
    if report["interrupted"]:
        sys.exit(f"{run} was interrupted, and is no whole run")
    folder.mkdir(parents=True, exist_ok=True)
    for finding in (each for kernel in report["kernels"] for each in kernel["findings"]):
        finding["script_file"] = None
        if case := finding["case_file"]:
            (folder / case).parent.mkdir(exist_ok=True)
            (folder / case).write_text(without_places((run / case).read_text()))
    (folder / "report.json").write_text(json.dumps(report, indent=2) + "\n")


if __name__ == "__main__":
    keep(*map(Path, sys.argv[1:]))
