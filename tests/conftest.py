"""Fixtures that all the tests share."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

SHARED = Path(__file__).resolve().parents[2] / "shared"
os.environ["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
os.environ["OOMCAST_LANG"] = "en"
os.environ.setdefault("OMP_NUM_THREADS", "1")


@pytest.fixture(scope="session")
def shared():
    """Reference measurements and logs, which are kept beside the checkout."""
    if not SHARED.is_dir():
        pytest.skip("the reference data in ../shared is absent")
    return SHARED


@pytest.fixture(scope="session")
def oomcast():
    """Runs the real command line in a subprocess."""

    def run(*words, env=None, **options):
        return subprocess.run(
            [sys.executable, "-m", "oomcast", *map(str, words)],
            capture_output=True,
            text=True,
            env={**os.environ, **(env or {})},
            **{"timeout": 600, **options},
        )

    return run
