"""Launching a command with the agent, and what its capture then holds."""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from oomcast.common.capture.file import Capture
from oomcast.common.capture.job import Ended, Note, Started
from oomcast.common.capture.request import Request
from oomcast.common.catalog.gpus import find_gpu
from oomcast.common.errors import InputError
from oomcast.common.messages.text import text
from oomcast.frontend.launch import launch
from oomcast.frontend.launch.sandbox import supervisor

DRIVER = """
import sys
from oomcast.common.capture.job import Ended
from oomcast.common.capture.request import Request
from oomcast.common.catalog.gpus import find_gpu
from oomcast.frontend.launch import launch
sys.exit(launch(sys.argv[2:], Request(sys.argv[1]), show_output=True).last(Ended).exit_code)
"""
FINISH = """
import time
from oomcast.common.capture.file import Writer
from oomcast.common.capture.memory import Coverage
from oomcast.common.capture.request import Request
from oomcast.common.catalog.gpus import find_gpu
Writer(Request.from_environment().capture).write(Coverage(steps=7, finished=True))
time.sleep(600)
"""


def start_ours(mode, code, tmp_path):
    """Our process, in a group of its own, with its scratch folder under `tmp_path`."""
    pipe = subprocess.PIPE
    return subprocess.Popen(
        [sys.executable, "-c", DRIVER, mode, sys.executable, "-c", code],
        env={**os.environ, "TMPDIR": str(tmp_path)},
        stdin=pipe,
        stdout=pipe,
        stderr=pipe,
        text=True,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )


def notes(capture):
    return [note.text.id for note in capture.all(Note)]


def test_the_capture_has_the_command_its_exit_code_and_its_last_output(tmp_path):
    command = [sys.executable, "-c", "print('x' * 99999, repr(open(0).read())); exit(7)"]

    launch(command, Request(), cwd=tmp_path, keep=tmp_path / "kept")

    capture = Capture.load(tmp_path / "kept")
    assert capture.last(Started).command == command
    assert capture.last(Ended).exit_code == 7
    assert capture.last(Ended).output_tail.endswith("xxx ''\n")
    assert len(capture.last(Ended).output_tail) < 20_000


def test_a_job_in_another_environment_gets_our_package_only_and_is_left_as_it_was(tmp_path):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "env"], check=True)
    packages = next((tmp_path / "env").glob("lib/*/site-packages"))
    (packages / "sitecustomize.py").write_text("THEIRS = 'ran'")
    (packages / "library.py").write_text("VALUE = 1")
    before = sorted(tmp_path.rglob("*"))
    code = (
        "import sys, library, sitecustomize, importlib.util as u;"
        "print(sitecustomize.THEIRS, 'oomcast.agent' in sys.modules, u.find_spec('typer'))"
    )

    capture = launch([tmp_path / "env/bin/python", "-c", code], Request())

    assert capture.last(Ended).output_tail == "ran True None\n"
    assert sorted(tmp_path.rglob("*")) == before


def test_sources_without_bytecode_are_compiled_once_and_again_when_they_change(tmp_path):
    def run():
        env = {"PYTHONWARNINGS": "always::SyntaxWarning"}
        command = [sys.executable, "-c", "import library"]
        return launch(command, Request(), cwd=tmp_path, env=env).last(Ended).output_tail

    (tmp_path / "library.py").write_text("print(1 is 1, time := 'first')")
    assert "SyntaxWarning" in run()  # which only the compiler gives
    assert run() == "True first\n"
    (tmp_path / "library.py").write_text("print('second')")
    assert run() == "second\n"


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ([], "empty"),
        (["no-such-program"], "not_found"),
        (["train.py"], "not_executable"),
        (["python train.py"], "quoted"),
        (["CUDA_VISIBLE_DEVICES=0", "python"], "assignment"),
        (["python", "-X", "dev", "-uI", "train.py"], "isolated"),
        (["./no-interpreter"], "cannot_start"),
        (["./missing/sbatch", "job.sh"], "elsewhere"),
    ],
)
def test_a_command_that_cannot_work_is_refused(tmp_path, command, message):
    (tmp_path / "train.py").touch()
    (tmp_path / "no-interpreter").write_text("#!/no/such/shell\n")
    (tmp_path / "no-interpreter").chmod(0o755)

    with pytest.raises(InputError) as caught:
        launch(command, Request(), cwd=tmp_path)

    assert caught.value.message.id == f"launch.{message}"


def test_a_script_that_resets_the_path_is_reported_and_still_cannot_write(tmp_path):
    script = "env PYTHONPATH=. python -c \"open('new', 'w')\"; true"

    capture = launch(["sh", "-c", script], Request(), cwd=tmp_path)

    assert notes(capture) == ["launch.no_agent"]
    assert not list(tmp_path.iterdir())


def test_the_agent_survives_a_bash_script_that_sets_its_own_path():
    script = "export PYTHONPATH=/a; PYTHONPATH=/b python -c 'import sys; print(sys.path[1])'"

    capture = launch(["bash", "-c", script], Request())

    assert (capture.last(Ended).output_tail, notes(capture)) == ("/b\n", [])


def test_a_job_sent_to_the_background_is_followed_and_then_not_waited_for(tmp_path):
    (tmp_path / "job.py").write_text(FINISH)
    seen = []

    capture = launch(
        ["sh", "-c", "python job.py &"], Request(), cwd=tmp_path, on_progress=seen.append
    )

    assert capture.last(Ended).exit_code == 0
    assert notes(capture) == []
    assert seen[-1] is capture


def test_a_dry_run_keeps_the_count_of_gpus_and_turns_trackers_and_shutdown_off():
    code = "import os, shutil, json; print(json.dumps([dict(os.environ), shutil.which('halt')]))"
    env = {"CUDA_VISIBLE_DEVICES": "2,3", "WANDB_MODE": "online"}
    code = code.replace("dict(os.environ)", f"[os.environ[name] for name in {list(env)}]")

    capture = launch([sys.executable, "-c", code], Request(), env=env)

    values, halt = json.loads(capture.last(Ended).output_tail)
    assert values == ["2,3", "disabled"]
    assert Path(halt).parent.name == "harmless"


def test_a_program_that_a_dry_run_refuses_says_so_in_the_requests_language():
    script = 'cat "$(command -v sbatch)"'

    capture = launch(["sh", "-c", script], Request(language="zh"))

    assert (
        text("launch.elsewhere", program="sbatch").render("zh") in capture.last(Ended).output_tail
    )


def test_a_fault_in_following_a_real_job_is_told_once_and_keeps_its_exit_code(capsys):
    def on_progress(capture):
        raise KeyError("ours")

    capture = launch(["sh", "-c", "sleep 0.7; exit 5"], Request("run"), on_progress=on_progress)

    assert capture.last(Ended).exit_code == 5
    assert capsys.readouterr().err.count("KeyError: 'ours'") == 1


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_signal_leaves_no_process_and_no_scratch_folder(tmp_path, number):
    code = (
        "import os, subprocess, time;"
        "daemon = subprocess.Popen(['sleep', '600'], start_new_session=True);"
        "print(os.getppid(), os.getpid(), daemon.pid); time.sleep(600)"
    )
    with start_ours("plan", code, tmp_path) as ours:
        processes = [Path("/proc", pid, "exe") for pid in ours.stderr.readline().split()]
        assert len(processes) == 3
        assert all(path.exists() for path in processes)

        os.killpg(ours.pid, number)
        ours.wait()

    deadline = time.monotonic() + (30 if number == signal.SIGKILL else 0)
    while time.monotonic() < deadline and processes[0].exists():
        time.sleep(0.05)
    assert not any(path.exists() for path in processes)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("send", [os.kill, os.killpg])
def test_a_real_run_has_our_input_and_output_and_gets_each_signal_once(tmp_path, send):
    code = f"""
import signal, sys, time
seen = []
signal.signal(signal.SIGTERM, lambda *_: seen.append(1))
open({str(tmp_path / "written")!r}, "w").write(input())
print("ready", flush=True)
while not seen:
    time.sleep(0.01)
time.sleep(0.8)
sys.exit(40 + len(seen))
"""
    with start_ours("run", code, tmp_path) as ours:
        print("typed", file=ours.stdin, flush=True)
        assert ours.stdout.readline() == "ready\n"

        send(ours.pid, signal.SIGTERM)

        assert ours.wait() == 41
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("written", "typed")]


def test_a_real_run_passes_on_standard_error_and_the_signal_that_killed_the_job(capfd):
    code = "import os, sys; print('said', file=sys.stderr, flush=True); os.kill(os.getpid(), 9)"

    capture = launch([sys.executable, "-c", code], Request("run"))

    assert (capture.last(Ended).exit_code, capfd.readouterr().err) == (-9, "said\n")


def test_a_script_is_followed_past_the_end_of_its_first_job(tmp_path):
    (tmp_path / "first.py").write_text(FINISH.replace("time.sleep(600)", ""))

    capture = launch(["sh", "-c", "python first.py; sleep 1; echo second"], Request(), cwd=tmp_path)

    assert capture.last(Ended).output_tail == "second\n"


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux shows what a process has mapped")
def test_a_job_that_is_slow_to_exit_is_not_taken_for_one_without_the_agent():
    # The C library sleeps at exit, after Python has freed its objects and with torch still loaded.
    script = (
        "import ctypes, torch; model = torch.nn.Linear(2, 2).cuda();"
        "model(torch.ones(2, 2).cuda()).sum().backward();"
        "torch.optim.SGD(model.parameters(), 0.1).step();"
        "c = ctypes.CDLL(None); getattr(c, '__cxa_atexit')(c.sleep, ctypes.c_void_p(5), None)"
    )

    capture = launch([sys.executable, "-c", script], Request(gpu_spec=find_gpu("4090")))

    assert notes(capture) == []


def test_a_worker_that_exits_while_it_is_inspected_does_not_stop_the_job(monkeypatch):
    looks = iter([[7], [8], [], [8], [8]])  # the processes that seem to lack the agent, each time
    monkeypatch.setattr(supervisor, "_descendants", lambda: next(looks))
    monkeypatch.setattr(supervisor, "_trains_without_agent", lambda pid, scratch: True)
    inspector = supervisor.Inspector(None)

    assert [inspector.finds_bypass() for _ in range(5)] == [False, False, False, False, True]
