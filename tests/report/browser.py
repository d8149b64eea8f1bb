"""The system's Chromium, headless. `python -m tests.report.browser` makes docs/report.png."""

import contextlib
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).parents[2]
QUIET = ["--disable-gpu", "--disable-quic", "--disable-component-update", "--disable-sync"]


@contextlib.contextmanager
def launched(chromium):
    from playwright.sync_api import sync_playwright  # a GPU machine collects tests without it

    with sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=chromium, args=QUIET)


def screenshot():
    """The examples' page, down to the end of its first finding."""
    with tempfile.TemporaryDirectory() as folder:
        shutil.copytree(ROOT / "examples", Path(folder, "examples"))
        targets = "-t examples/paged_decode.py -t examples/paged_decode_bug.py"
        for command in (f"check {targets} --effort quick", "report reports/latest"):
            subprocess.run([sys.executable, "-m", "oracle", *command.split()], cwd=folder)
        with launched(shutil.which("chromium")) as browser:
            page = browser.new_page(viewport={"width": 1180, "height": 1600})
            page.goto(Path(folder, "reports/latest/report.html").as_uri())
            card = page.locator("article").first.bounding_box()
            clip = {"x": 0, "y": 0, "width": 1180, "height": card["y"] + card["height"] + 13}
            page.screenshot(path=ROOT / "docs/report.png", clip=clip)


if __name__ == "__main__":
    screenshot()
