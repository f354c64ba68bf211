"""Forecasts the small jobs in forecast/jobs.py, each launch in a fork of one process."""

import dataclasses
import json
import subprocess
import sys
import tempfile
from pathlib import Path

from oomcast.common.capture.codec import dumps
from oomcast.common.capture.file import Capture
from oomcast.common.capture.request import Request
from oomcast.common.catalog.gpus import find_gpu
from oomcast.frontend.plan.relaunch import settled_capture

PATIENT = 3600.0  # so that no outcome depends on how busy the machine is


class JobServer(subprocess.Popen):
    def __init__(self, folder):
        command = [sys.executable, str(Path(__file__).parent / "forecast" / "jobs.py")]
        super().__init__(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        self.folder = folder

    def forecast(self, job, request=(), env=None, **options):
        """Runs a job as `oomcast plan` would, or with `request=None` on the plain CPU."""
        if request is None:
            return self.launch(job, None, env, options)
        asked = {"gpu_spec": find_gpu("A100 80GB"), "time_budget": PATIENT, **dict(request)}
        launches = []

        def launch(request):
            launches.append(request)
            return self.launch(job, request, env, options)

        capture = settled_capture(Request(**asked), launch)
        capture.launches = len(launches)
        return capture

    def launch(self, job, request, env, options):
        folder = Path(tempfile.mkdtemp(dir=self.folder))
        path, log = folder / "capture.jsonl", folder / "log"
        if request is not None:
            request = dataclasses.replace(request, capture=str(path), scratch=str(folder))
        options = {**options, "folder": str(folder)}
        order = {"job": job, "request": request, "options": options, "env": env or {}}
        print(dumps({**order, "log": str(log)}), file=self.stdin, flush=True)
        assert self.stdout.readline() == "0\n", log.read_text()
        output = log.read_text()
        assert "Traceback" not in output or options.get("ending"), output
        capture = Capture.load(path) if request else Capture()
        capture.output = output
        seen = folder / "seen.json"
        capture.seen = json.loads(seen.read_text()) if seen.exists() else None
        return capture
