"""What the job's process says by itself is in the language that oomcast was asked for."""

import os
import re
import subprocess
import sys

import pytest

# It prints a mistake in calling the guard, the error that stops a job, and an event.
SCRIPT = """
import sys, torch, oomcast
from oomcast.agent.guard.session import GuardLog, GuardSession
from oomcast.common.messages.text import text

def never_fits(batch):
    raise torch.cuda.OutOfMemoryError("CUDA out of memory.")

for model in ("not a model", torch.nn.Linear(2, 2)):
    try:
        oomcast.Guard(model).backward(never_fits, torch.ones(1, 2))
    except Exception as error:
        print(str(error).splitlines()[0], flush=True)
sys.stderr = sys.stdout
GuardLog(GuardSession()).once("whole", text("guard.not_split"))
"""


def languages(output):
    return ["zh" if re.search("[\u4e00-\u9fff]", line) else "en" for line in output.splitlines()]


@pytest.mark.parametrize(("asked", "locale"), [("zh", "en"), ("en", "zh")])
def test_the_job_speaks_the_language_of_the_command(oomcast, tmp_path, asked, locale):
    options = ["--lang", asked, "--capture", tmp_path / "run.jsonl"]

    done = oomcast("run", *options, "--", "python", "-c", SCRIPT, env={"OOMCAST_LANG": locale})

    assert languages(done.stdout) == [asked] * 3, done.stderr


def test_without_a_command_it_speaks_the_language_of_the_locale():
    env = {**os.environ, "OOMCAST_LANG": "zh"}

    done = subprocess.run([sys.executable, "-c", SCRIPT], env=env, capture_output=True, text=True)

    assert languages(done.stdout) == ["zh"] * 3, done.stderr
