"""A failure of oomcast's own costs a real job that part alone, and is never silent."""

import json
import sys

import pytest

from oomcast.common import debug

# `None` in sys.modules makes the import of that module fail.
JOB = """
import sys
sys.modules[sys.argv[1]] = None
import torch
weight = torch.nn.Parameter(torch.ones(2))
optimizer = torch.optim.SGD([weight], lr=0.1)
weight.sum().backward()
optimizer.step()
print("the job finished")
"""


@pytest.mark.parametrize(
    ("broken", "said", "steps"),
    [
        ("observe.setup", "could not describe this job's set-up", 1),
        ("guard.trainer", "oomcast itself failed", 1),
        ("monitor.watch", "The job goes on", 0),
    ],
)
def test_a_part_that_cannot_start_is_named_and_the_others_work(
    oomcast, tmp_path, broken, said, steps
):
    job, answer = [sys.executable, "-c", JOB, f"oomcast.agent.{broken}"], tmp_path / "answer.json"

    done = oomcast("run", "--json", answer, "--", *job, env={"COLUMNS": "500"}, cwd=tmp_path)

    assert done.returncode == 0 and "the job finished" in done.stdout
    assert said in done.stderr and broken in done.stderr
    assert json.loads(answer.read_text())["steps"] == steps


def test_a_patch_that_no_longer_fits_does_not_fail_the_jobs_import(oomcast, tmp_path):
    (tmp_path / "accelerate").mkdir()
    (tmp_path / "accelerate" / "__init__.py").touch()
    (tmp_path / "accelerate" / "accelerator.py").write_text("class Accelerator: pass")
    job = [sys.executable, "-c", "import torch, accelerate.accelerator"]

    done = oomcast("run", "--", *job, env={"COLUMNS": "500", "OOMCAST_DEBUG": "1"}, cwd=tmp_path)

    assert done.returncode == 0
    assert "could not attach to accelerate.accelerator" in done.stderr
    assert "patch: applied torch.autograd.backward" in done.stderr
    assert "patch: missed accelerate.accelerator.Accelerator.save_state" in done.stderr
    assert "error: while" in done.stderr and "MissingTargetError" in done.stderr


@pytest.mark.parametrize(
    ("value", "topics"),
    [("", ""), ("0", ""), ("1", "patch error"), ("patch, schedule", "patch"), ("error", "error")],
)
def test_the_variable_chooses_the_topics(monkeypatch, value, topics):
    monkeypatch.setenv("OOMCAST_DEBUG", value)

    assert [topic for topic in ("patch", "error") if debug.enabled(topic)] == topics.split()


def test_a_forecast_says_why_each_step_was_executed(oomcast, tmp_path):
    loop = (
        "import torch\n"
        "model = torch.nn.Linear(8, 8).cuda()\n"
        "optimizer = torch.optim.SGD(model.parameters(), lr=0.1)\n"
        "for batch in torch.utils.data.DataLoader(torch.zeros(100, 8), batch_size=2):\n"
        "    model(batch.cuda()).sum().backward()\n"
        "    optimizer.step()\n"
        "    optimizer.zero_grad()\n"
    )
    words = ["plan", "--gpu", "4090", "--json", "-", "--", sys.executable, "-c", loop]

    done = oomcast(*words, env={"OOMCAST_DEBUG": "schedule"}, cwd=tmp_path)

    reasons = [line for line in done.stderr.splitlines() if "executing 2 rows" in line]
    assert "step 1, micro-batch 1" in reasons[0] and "because the run is short" in reasons[0]
    assert len(reasons) == json.loads(done.stdout)["coverage"]["executed"] < 50
    assert "patch:" not in done.stderr
