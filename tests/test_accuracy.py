"""A quick subset of the jobs that were measured on a real GPU. `make accuracy` scores them all."""

import subprocess
import sys
from pathlib import Path

import pytest

SCORE = Path(__file__).resolve().parents[1] / "accuracy" / "score.py"


def score(*words):
    return subprocess.run([sys.executable, SCORE, *words], capture_output=True, text=True)


@pytest.mark.parametrize("case", ["ops-llama-qlora", "ops-opt-full-fp16-eager", "fail-d"])
def test_a_forecast_is_within_the_marks(case):
    done = score("reference", f"/{case}$")

    assert done.returncode == 0, done.stdout + done.stderr
    assert "of 1 cases" in done.stdout


def test_a_command_that_gives_no_forecast_misses_the_marks():
    done = score("reference", "/fail-d$", "--command", "false")

    assert done.returncode == 1
    assert "no forecast" in done.stdout


def test_a_pattern_that_matches_no_case_does_not_pass():
    done = score("reference", "no-such-case")

    assert done.returncode == 1
    assert "No measured case matches" in done.stderr
