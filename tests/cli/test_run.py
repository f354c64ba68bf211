"""`oomcast run`, with the real command line. Jobs that train do so on the virtual GPU."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from oomcast.common.capture.file import Capture
from oomcast.common.capture.memory import Step

JOB = Path(__file__).parents[1] / "guard" / "plain_job.py"


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


@pytest.fixture
def train(oomcast, tmp_path):
    def run(*habits, options=(), env=None):
        words = ["--virtual-gpu", "4090", "--memory-limit", "180MiB", "--json", tmp_path / "a.json"]
        done = oomcast("run", *words, *options, "--", "python", JOB, *habits, env=env)
        return done, json.loads((tmp_path / "a.json").read_text())

    return run


def test_input_output_and_the_exit_code_pass_through(oomcast):
    script = "import sys; print(input()[::-1]); print('warned', file=sys.stderr); sys.exit(7)"

    done = oomcast("run", "--", "python", "-c", script, input="abc\n")

    assert (done.returncode, done.stdout) == (7, "cba\n")
    assert done.stderr.startswith("warned\noomcast: The job ended with exit code 7")


@pytest.mark.parametrize(("handler", "code"), [("lambda *_: sys.exit(9)", 9), ("0", -15)])
def test_a_signal_reaches_the_job_and_its_death_is_ours(handler, code):
    script = f"import signal, sys, time; signal.signal(15, {handler} or signal.SIG_DFL)\n"
    script += "print(flush=True); time.sleep(100)"
    command = [sys.executable, "-m", "oomcast", "run", "--", "python", "-c", script]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as ours:
        ours.stdout.readline()

        os.kill(ours.pid, signal.SIGTERM)

        assert ours.wait(60) == code


@pytest.mark.parametrize(
    ("words", "named"),
    [
        ([], "Give the command"),
        (["--watch-only", "--skip-rows", "--", "true"], "--skip-rows needs the guard"),
        (["--memory-limit", "lots", "--", "true"], "lots"),
        (["--virtual-gpu", "2x4090", "--", "true"], "one GPU"),
        (["--", "no-such-program"], "no-such-program"),
    ],
)
def test_bad_input_is_named(oomcast, words, named):
    done = oomcast("run", *words)

    assert done.returncode == 2 and named in done.stderr


def test_a_leak_is_told_once_with_its_line_and_the_record_survives_a_kill(train):
    done, answer = train("leak", "killed", options=["--watch-only"])

    line = JOB.read_text().splitlines().index("        history.append(logits.detach())") + 1
    assert done.returncode == -signal.SIGKILL
    assert done.stderr.count("Memory is leaking") == 1
    assert f"plain_job.py:{line}, is never freed" in done.stderr
    assert answer["leak"]["bytes_per_step"] == pytest.approx(4 * 60 * 4000 * 4, rel=0.01)
    assert answer["leak"]["holder"] == "history (list)" and not answer["events"]
    steps = Capture.load(answer["capture"]).all(Step)
    assert [step.batch.shapes["input_ids"] for step in steps] == [[4, 60]] * 30


def test_a_failure_is_diagnosed_with_the_row_to_blame(train):
    done, answer = train("long", options=["--lang", "zh"])

    assert done.returncode == 1 and "显存不足：已完成 12 步" in done.stderr
    assert [cause["id"] for cause in answer["causes"]] == ["long-batch", "logits"]
    assert answer["oom"]["rows"][0] == 49
    assert [growth["kind"] for growth in answer["growth"]] == ["long-batch"]
    assert [event["kind"] for event in answer["events"]] == ["expandable"]


def test_the_same_job_finishes_under_the_guard_and_keeps_its_allocator_settings(train):
    done, answer = train("long", "guard", env={"PYTORCH_CUDA_ALLOC_CONF": "max_split_size_mb:64"})

    assert (done.returncode, done.stdout, answer["steps"]) == (0, "done\n", 30)
    assert answer["means"]["chunked"] and "expandable" not in done.stderr


def test_a_fault_in_watching_does_not_kill_the_job(train):
    done, _ = train("sabotage")

    assert (done.returncode, done.stdout) == (0, "done\n")
    assert "stopped monitoring" in done.stderr
