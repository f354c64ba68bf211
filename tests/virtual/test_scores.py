"""A quick subset of the jobs that were measured on a real GPU."""

import subprocess
import sys

import pytest


@pytest.mark.parametrize("case", ["ops-llama-qlora", "ops-opt-full-fp16-eager", "fail-d"])
def test_a_forecast_is_within_the_marks(shared, case):
    command = [sys.executable, shared / "score.py", "plan", f"/{case}$"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout
