"""The allocator gives the same answers whether it is compiled or runs as plain Python."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import oomcast

TESTS = Path(__file__).parents[1]
TRIAL = """
import random
from oomcast.common.allocator import Allocator, Settings
from forecast.test_repeats import replay
for options in ("", "expandable_segments:True", "max_split_size_mb:64,roundup_power2_divisions:4"):
    allocator, draw, held = Allocator(Settings.parse(options), 2**40), random.Random(0), []
    for turn in range(3000):
        held.append(allocator.malloc(int(2 ** draw.uniform(4, 33))))
        if len(held) > 50:
            allocator.free(held.pop(draw.randrange(50)))
        if turn % 500 == 0:
            allocator.empty_cache()
    print(held, allocator.peak_allocated, allocator.peak_reserved)
    print(replay(0, options, 2**50, True)[0])
"""


def test_plain_python_decides_as_the_installed_build_does(tmp_path):
    package, compiled = Path(oomcast.__file__).parent, shutil.ignore_patterns("*.so", "*.pyd")
    shutil.copytree(package, tmp_path / "oomcast", ignore=compiled)

    installed, plain = (
        subprocess.check_output([sys.executable, "-c", TRIAL], env=os.environ | extra, cwd=TESTS)
        for extra in ({}, {"PYTHONPATH": str(tmp_path)})
    )

    assert installed == plain
