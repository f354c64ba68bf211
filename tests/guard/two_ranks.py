"""Starts two real ranks, over gloo on loopback."""

import json
import os
import socket
import subprocess
import sys
import tempfile
from pathlib import Path


def start(*scenarios, timeout=300):
    """Each rank's exit code, its results by scenario, and its standard error. There is no
    launcher, which would end one rank when the other dies and so hide a hang."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    env = {
        **os.environ,
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(port),
        "GLOO_SOCKET_IFNAME": "lo",
        "WORLD_SIZE": "2",
        "LOCAL_WORLD_SIZE": "2",
        "CUDA_VISIBLE_DEVICES": "",
        "PYTHONPATH": os.pathsep.join([str(Path(__file__).parents[1]), *sys.path]),
    }
    with tempfile.TemporaryDirectory() as folder:
        logs = [Path(folder, f"{rank}.log") for rank in (0, 1)]
        ranks = []
        for rank, log in enumerate(logs):
            own = {"RANK": str(rank), "LOCAL_RANK": str(rank), "FOLDER": folder}
            with log.open("w") as file:
                command = [sys.executable, "-m", "guard.scenarios", *scenarios]
                ranks.append(subprocess.Popen(command, env=env | own, stdout=file, stderr=file))
        try:
            codes = [rank.wait(timeout) for rank in ranks]
        finally:
            for rank in ranks:
                rank.kill()
        texts = [log.read_text() for log in logs]
    lines = [
        [line[7:] for line in text.splitlines() if line.startswith("RESULT ")] for text in texts
    ]
    return codes, [dict(map(json.loads, found)) for found in lines], texts
