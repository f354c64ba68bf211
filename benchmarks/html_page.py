"""How long a run of 100,000 steps takes to become a page, and to open."""

import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from playwright.sync_api import sync_playwright

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from report import recorded

with tempfile.TemporaryDirectory() as folder, sync_playwright() as playwright:
    capture, page = recorded.write(Path(folder, "job"), 100_000, 61_803), Path(folder, "job.html")
    start = time.perf_counter()
    command = [sys.executable, "-m", "oomcast", "report", capture, "--html", page]
    subprocess.run(command, check=True, capture_output=True)
    print(f"written in {time.perf_counter() - start:.1f} s, {page.stat().st_size / 1000:.0f} kB")
    tab = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
    tab.goto(page.as_uri())
    loaded = tab.evaluate("performance.getEntriesByType('navigation')[0].loadEventEnd")
    print(f"opened in {loaded / 1000:.2f} s")
