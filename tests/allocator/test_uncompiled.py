"""The allocator gives the same answers on any Python, whether or not it is compiled."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import oomcast
from oomcast.common.allocator import core
from oomcast.frontend.launch import bootstrap

TESTS = Path(__file__).parents[1]
TRIAL = """
import random
from oomcast.common.allocator import Allocator, Settings
from forecast.random_spans import replay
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


AS_A_JOB = """
import bootstrap
bootstrap._import_our_package()
from oomcast.common.allocator import core
print(core.__file__)
"""
PACKAGE = Path(oomcast.__file__).parent


def output_of(python, code, **variables):
    env = os.environ | variables | {"PYTHONDONTWRITEBYTECODE": "1"}
    return subprocess.check_output([python, "-c", code], env=env, cwd=TESTS, text=True)


@pytest.fixture(scope="module")
def installed():
    return output_of(sys.executable, TRIAL)


def test_plain_python_decides_as_the_installed_build_does(tmp_path, installed):
    shutil.copytree(PACKAGE, tmp_path / "oomcast", ignore=shutil.ignore_patterns("*.so", "*.pyd"))

    assert output_of(sys.executable, TRIAL, PYTHONPATH=str(tmp_path)) == installed


@pytest.mark.parametrize(("version", "suffix"), [("3.10", ".py"), ("3.13", ".abi3.so")])
def test_a_job_on_another_python_gets_the_build_if_it_can_load_it(
    tmp_path, installed, version, suffix
):
    python, variables = f"python{version}", {"PYENV_VERSION": version, "PYTHONPATH": str(tmp_path)}
    if not core.__file__.endswith(".abi3.so"):
        pytest.skip("oomcast was not built for the stable ABI")
    try:
        output_of(python, "", **variables)
    except (OSError, subprocess.CalledProcessError):
        pytest.skip(f"there is no {python}")
    shutil.copy(bootstrap.__file__, tmp_path)
    (tmp_path / "oomcast").symlink_to(PACKAGE)

    file, _, answers = output_of(python, AS_A_JOB + TRIAL, **variables).partition("\n")

    assert file.endswith(suffix) and answers == installed
