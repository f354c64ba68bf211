"""The same random file operations, done for real and behind the redirect, must look the same."""

import shutil
import subprocess
import sys

from oomcast.common.capture.job import Ended
from oomcast.common.capture.request import Request
from oomcast.frontend.launch import launch

OPERATIONS = """
import os, random, shutil, sys
from pathlib import Path

def write(mode):
    def operation(a, b):
        with open(a, mode) as file:
            file.write(b)
    return operation

operations = [
    *map(write, ("w", "a", "x", "r+")), os.rename, os.rename, shutil.copy,
    lambda a, b: os.mkdir(a), lambda a, b: os.makedirs(a, exist_ok=True),
    lambda a, b: os.remove(a), lambda a, b: os.rmdir(a), lambda a, b: shutil.rmtree(a),
    lambda a, b: os.symlink(b[0], a), lambda a, b: Path(a).read_text(),
    lambda a, b: sorted(os.listdir(a)), lambda a, b: os.path.isdir(a),
]
import hashlib
for seed, folder in enumerate(sorted(Path().resolve().iterdir())):
    os.chdir(folder)
    choose, seen = random.Random(seed), []
    for _ in range(60):
        a, b = ("/".join(choose.choices("abc", k=choose.randint(1, 3))) for _ in range(2))
        try:
            seen.append(choose.choice(operations)(a, b))
        except OSError:
            seen.append("failed")
    for path in sorted(Path().rglob("*")):
        seen.append((str(path), path.is_symlink(), path.is_file() and path.read_text()))
    print(seed, hashlib.md5(repr(seen).encode()).hexdigest())
"""


def test_random_operations_give_what_a_real_disk_gives(tmp_path, monkeypatch):
    for seed in range(60):
        for name in ("a/a/a", "a/b", "b/c/a", "c"):
            path = tmp_path / "shadowed" / str(seed) / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(name)
    shutil.copytree(tmp_path / "shadowed", tmp_path / "real")
    command = [sys.executable, "-c", OPERATIONS]
    monkeypatch.setenv("OOMCAST_BARRIER", "python")

    capture = launch(command, Request(), cwd=tmp_path / "shadowed")

    expected = subprocess.check_output(command, cwd=tmp_path / "real", text=True)
    assert capture.last(Ended).output_tail == expected
    files = [path for path in (tmp_path / "shadowed").rglob("*") if not path.is_dir()]
    assert len(files) == 240
    assert all(str(path).endswith(path.read_text()) for path in files)
