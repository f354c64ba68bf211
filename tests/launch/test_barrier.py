"""Under each layer of the write barrier, a job's writes seem to work and change no real file."""

import shutil
import sqlite3
import sys
from pathlib import Path

import pytest

from oomcast.common.capture.job import Ended, Note
from oomcast.common.capture.request import Request
from oomcast.frontend.launch import barrier_warning, launch
from oomcast.frontend.launch.sandbox import barrier, restrict

WRAPPER = """
set -eu
mkdir -p out/logs
python vandal.py "$@" 2>&1 | tee out/logs/train.log
cp -r out backup
mv out/logs out/old-logs
touch out/old-logs/done
rm -rf out/best backup
python -c "import os; print(sorted(os.listdir('out/old-logs')), os.path.exists('out/best'))"
"""


@pytest.fixture(params=barrier.LAYERS)
def layer(request, monkeypatch):
    works = {"overlay": barrier._overlay_works, "kernel": restrict.available, "python": lambda: 1}
    if not works[request.param]():
        pytest.skip(f"this machine lacks the {request.param} layer")
    monkeypatch.setenv("OOMCAST_BARRIER", request.param)
    return request.param


@pytest.fixture
def project(tmp_path):
    files = {"checkpoint-1000/adapter.bin": "precious", "checkpoint-500/state/rng": "older"}
    files |= dict.fromkeys(("adapter.bin", "adapter.safetensors", "log.txt", "notes.txt"), "old")
    for name, content in files.items():
        (tmp_path / "out" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "out" / name).write_text(content)
    (tmp_path / "link").symlink_to("out")
    database = sqlite3.connect(tmp_path / "out/train.db")
    database.executescript("create table runs (id); insert into runs values (1)")
    database.close()
    shutil.copy(Path(__file__).with_name("vandal.py"), tmp_path)
    return tmp_path


def fingerprint(folder):
    return {
        path: (path.is_file() and path.read_bytes(), path.lstat().st_mode, path.lstat().st_ctime_ns)
        for path in (folder, *folder.rglob("*"))
    }


def test_a_job_goes_on_as_if_it_had_written_and_every_byte_stays(project, layer):
    before = fingerprint(project)
    options = ["--libraries"] if layer != "python" else []

    capture = launch(["bash", "-c", WRAPPER, "bash", *options], Request(), cwd=project)

    assert capture.last(Ended).output_tail.endswith("python done\n['done', 'train.log'] False\n")
    assert fingerprint(project) == before
    assert (barrier_warning() is not None) == (layer == "python")


@pytest.mark.skipif(sys.platform != "linux", reason="macOS has not been tried")
def test_the_kernel_stops_programs_that_know_nothing_of_the_redirect(project, layer):
    if layer == "python":
        pytest.skip("this layer has no kernel barrier, and warns of it")
    before = fingerprint(project)
    script = """
        /bin/chmod 000 out/log.txt; /usr/bin/touch out/notes.txt; sed -i s/old/new/ out/notes.txt
        /bin/rm -r out/checkpoint-500; /bin/mv out/adapter.bin "$TMPDIR"
        python -I -c "import os; os.truncate('out/log.txt', 0)"
        python -c "print('trained')" > out/log.txt && cat out/log.txt
    """

    capture = launch(["bash", "-c", script], Request(), cwd=project)

    assert fingerprint(project) == before
    if layer == "overlay":
        assert capture.last(Ended).output_tail == "trained\n"
    else:
        assert [note.text.values for note in capture.all(Note)] == [{"path": "out/log.txt"}]


def test_a_hub_cache_that_also_holds_their_work_is_not_writable(project, layer):
    before = fingerprint(project)
    command = [sys.executable, "-c", "import shutil; shutil.rmtree('out/checkpoint-500')"]

    capture = launch(command, Request(), cwd=project, env={"HF_HUB_CACHE": "out"})

    assert capture.last(Ended).exit_code == 0
    assert fingerprint(project) == before


def test_the_untried_sandbox_of_macos_leaves_the_warning_on(monkeypatch):
    monkeypatch.setenv("OOMCAST_BARRIER", "kernel")
    monkeypatch.setattr(restrict, "available", lambda: True)
    monkeypatch.setattr(sys, "platform", "darwin")

    assert barrier_warning() is not None


def test_compiled_libraries_go_on_as_if_they_had_written_and_deleted(project, layer):
    before = fingerprint(project)
    command = [sys.executable, Path(__file__).with_name("native_writers.py")]

    ended = launch(command, Request(), cwd=project).last(Ended)

    assert ended.output_tail.endswith("all done\n"), ended.output_tail
    assert ended.exit_code == 0
    assert fingerprint(project) == before
