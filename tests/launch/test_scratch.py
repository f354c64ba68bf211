"""No scratch folder outlasts the processes that need it, even after `kill -9`."""

import contextlib
import os
import signal
import subprocess
import sys
import tempfile
import time

import pytest

from oomcast.frontend.launch.scratch import new_scratch

WAITS = "import os, time; print('job', os.getpid(), flush=True); time.sleep(600)"


@pytest.fixture
def temporary(tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    return tmp_path


def kill_oomcast_once_its_job_runs(*words):
    """Return the id of the job's process."""
    command = [sys.executable, "-m", "oomcast", *words, "--", sys.executable, "-c", WAITS]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as ours:
        line = next(line for line in ours.stdout if line.startswith(b"job "))
        ours.kill()
    return int(line.split()[1])


def left_after_waiting(folder, act=lambda: None):
    for _ in range(600):
        act()
        if not (left := list(folder.glob("oomcast-*"))):
            break
        time.sleep(0.1)
    return left


def launch_another():
    with new_scratch():
        pass


def test_a_killed_forecast_leaves_nothing(temporary):
    kill_oomcast_once_its_job_runs("plan", "--gpu", "4090", "--show-output")

    assert left_after_waiting(temporary) == []


def test_a_real_job_keeps_its_folder_until_it_ends_and_the_next_launch_removes_it(temporary):
    job = kill_oomcast_once_its_job_runs("run", "--capture", str(temporary / "run.jsonl"))
    try:
        launch_another()
        assert len(list(temporary.glob("oomcast-*/site"))) == 1
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.kill(job, signal.SIGKILL)

    assert left_after_waiting(temporary, launch_another) == []


def test_a_folder_in_use_and_a_persons_own_are_left_alone(temporary):
    (temporary / "oomcast-notes").mkdir()

    with new_scratch() as first:
        launch_another()

        assert set(temporary.iterdir()) == {first.root, temporary / "oomcast-notes"}
