"""Fixtures that forecast the small jobs in jobs.py."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from oomcast.common.capture.codec import dumps
from oomcast.common.capture.file import Capture
from oomcast.common.capture.request import Request
from oomcast.common.catalog.gpus import find_gpu

PATIENT = 3600.0  # so that no outcome depends on how busy the machine is


@pytest.fixture(scope="package")
def server():
    command = [sys.executable, str(Path(__file__).with_name("jobs.py"))]
    pipe = subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True) as process:
        yield process


@pytest.fixture
def forecast(server, tmp_path_factory):
    """Runs a job of `jobs.py` under the driver, or with `request=None` on the plain CPU."""

    def run(job, request=(), env=None, **options):
        folder = tmp_path_factory.mktemp("job")
        path, log = folder / "capture.jsonl", folder / "log"
        if request is not None:
            asked = {"gpu_spec": find_gpu("A100 80GB"), "time_budget": PATIENT, **dict(request)}
            request = Request(capture=str(path), scratch=str(folder), **asked)
        options["folder"] = str(folder)
        order = {"job": job, "request": request, "options": options, "env": env or {}}
        print(dumps({**order, "log": str(log)}), file=server.stdin, flush=True)
        assert server.stdout.readline() == "0\n", log.read_text()
        output = log.read_text()
        assert "Traceback" not in output or options.get("ending"), output
        capture = Capture.load(path) if request else Capture()
        seen = folder / "seen.json"
        capture.seen = json.loads(seen.read_text()) if seen.exists() else None
        return capture

    return run
