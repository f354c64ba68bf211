"""A trial that starts from the copy of a job's process answers as a fresh launch does."""

import contextlib
import dataclasses
import sys
import textwrap

import pytest

from oomcast.common.capture.changes import Revisit
from oomcast.common.capture.job import Ended, Setup
from oomcast.common.capture.memory import Step
from oomcast.common.capture.request import Request
from oomcast.common.capture.timing import RunTime
from oomcast.common.catalog.gpus import find_gpu
from oomcast.frontend.launch.standby import Standby
from oomcast.frontend.plan import answer
from oomcast.frontend.plan.job import Job

EXPANDABLE = {"allocator": "expandable_segments:True"}
START = """
import os, random, threading, torch
print("it has imported")
random.seed(0)
torch.manual_seed(0)
"""
# It reads its lengths from a file that it opened early, and would resume from a checkpoint.
LOOP = """
lengths = open("lengths.txt", "rb", buffering=0)
loader = torch.utils.data.DataLoader(
    range(32), batch_size=8, shuffle=True, num_workers=1,
    collate_fn=lambda rows: torch.ones(len(rows), 200 + max(rows), 64),
)
model = torch.nn.Linear(64, 4096).cuda()
optimizer = torch.optim.AdamW(model.parameters())
for batch in [] if os.path.exists("out/last/step") else loader:
    extra = torch.ones(random.randrange(10**6) + lengths.read(1)[0] * 10**4, device="cuda")
    model(batch.cuda()).sum().backward()
    optimizer.step()
os.makedirs("out/last")
open("out/last/step", "w").close()
"""
TRAINER = """
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments, trainer_utils
rows = [torch.arange(random.randrange(200, 900)) for _ in range(24)]
def collate(rows):
    ids = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True)
    return {"input_ids": ids, "labels": ids}
arguments = TrainingArguments(
    "out", per_device_train_batch_size=4, num_train_epochs=1, report_to="none", bf16=True,
    remove_unused_columns=False,
)
sizes = dict(hidden_size=128, intermediate_size=512, num_hidden_layers=2, num_attention_heads=2)
trainer = Trainer(LlamaForCausalLM(LlamaConfig(**sizes)), arguments, collate, train_dataset=rows)
trainer.train(trainer_utils.get_last_checkpoint("out"))
"""
# From its second step on, playing its middle layers would leave out half of their backward pass.
TWO_PASSES = """
from transformers.pytorch_utils import Conv1D
class Model(torch.nn.Module):
    def forward(self, hidden):
        for layer in self.layers:
            hidden = layer(hidden)
        return hidden.sum()
model = Model()
model.layers = torch.nn.ModuleList(Conv1D(512, 512) for _ in range(8)).cuda()
optimizer = torch.optim.SGD(model.parameters())
for step in range(3):
    batch = torch.ones(64, 512, device="cuda")
    sum(model(batch) for _ in range(2 if step else 1)).backward()
    optimizer.step()
    optimizer.zero_grad()
"""

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="Only Linux keeps a copy.")


@pytest.fixture
def forecast_once(tmp_path):
    """Forecast a script, and return the job from which trials are made."""
    (tmp_path / "lengths.txt").write_text("9a5z3k7q1m" * 4)
    (tmp_path / "out").mkdir()
    (tmp_path / "out" / "old.txt").write_text("the last run's")

    def run(*parts, **request):
        (tmp_path / "job.py").write_text("\n".join(map(textwrap.dedent, (START, *parts))))
        asked = Request(gpu_spec=find_gpu("4090"), **request)
        job = Job([sys.executable, "job.py"], asked, cwd=str(tmp_path), standby=standby)
        assert dataclasses.replace(job, leaves_copy=True).forecast(None).verdict != "unknown"
        return job

    with contextlib.closing(Standby()) as standby:
        yield run
    assert [path.name for path in (tmp_path / "out").iterdir()] == ["old.txt"]
    assert (tmp_path / "out" / "old.txt").read_text() == "the last run's"


def is_from_copy(result):
    return "it has imported" not in result.capture.last(Ended).output_tail


def figures(result):
    capture = result.capture
    return result.verdict, capture.all(Step), capture.usages(), capture.last(Setup)


def assert_as_afresh(job, changes):
    trial = job.changed(changes).forecast(None)
    fresh = dataclasses.replace(job, standby=None).changed(changes).forecast(None)

    assert is_from_copy(trial) and not is_from_copy(fresh)
    assert trial.coverage.steps > 1 and figures(trial) == figures(fresh)


@pytest.mark.parametrize("barrier", ["overlay", "kernel"])
def test_trials_of_a_loop_see_the_files_and_the_randomness_of_a_fresh_start(
    forecast_once, monkeypatch, barrier
):
    monkeypatch.setenv("OOMCAST_BARRIER", barrier)
    job = forecast_once(LOOP)

    for changes in ({"batch_size": 2}, EXPANDABLE):
        assert_as_afresh(job, changes)


def test_trials_of_a_trainer_equal_fresh_ones(forecast_once):
    job = forecast_once(TRAINER, memory_limit=2**30)

    for changes in ({"batch_size": 2, "accumulation": 2, "checkpointing": True}, {"guard": True}):
        assert_as_afresh(job, changes)


@pytest.mark.parametrize(
    ("before", "gpu", "is_copied"),
    [("", "H100", True), ("", "T4", False), ("torch.cuda.get_device_name()", "H100", False)],
)
def test_a_copy_serves_for_another_gpu_unless_the_job_has_looked_at_its_own(
    forecast_once, before, gpu, is_copied
):
    job = forecast_once(before, LOOP).with_request(gpu_spec=find_gpu(gpu))

    trial, fresh = job.forecast(None), dataclasses.replace(job, standby=None).forecast(None)

    assert is_from_copy(trial) == is_copied and figures(trial) == figures(fresh)
    assert trial.capture.last(RunTime) == fresh.capture.last(RunTime)


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("", "open('out/old.txt', 'w').close()"),
        ("", "os.remove('out/old.txt')"),
        ("log = open('log', 'w')", "log.write('done')"),
        ("os.environ['PYTORCH_CUDA_ALLOC_CONF'] = 'max_split_size_mb:64'", ""),
        ("threading.Thread(target=threading.Event().wait, daemon=True).start()", ""),
    ],
    ids=["overwrites", "deletes", "logs", "sets the allocator", "has a thread"],
)
def test_a_job_that_a_copy_would_misrepresent_is_started_afresh(forecast_once, before, after):
    job = forecast_once(before, LOOP, after)
    if after.count("old.txt") and not job.standby.held.scratch.overlaid():
        pytest.skip("Python's own layer can put that file back.")

    trial = job.changed(EXPANDABLE).forecast(None)

    assert trial.fits and not is_from_copy(trial)


def test_a_script_that_trains_in_a_child_is_started_afresh(forecast_once, tmp_path):
    (tmp_path / "child.py").write_text(START.replace("it has imported", "") + LOOP)
    job = forecast_once(f"os.system('{sys.executable} child.py'); torch.nn.Linear(2, 2)")

    trial = job.changed(EXPANDABLE).forecast(None)

    assert trial.setup.allocator == EXPANDABLE["allocator"] and not is_from_copy(trial)


def test_a_trial_whose_played_layers_are_in_doubt_ends_with_all_executed(forecast_once):
    job = forecast_once(TWO_PASSES)

    trial = job.changed(EXPANDABLE).forecast(None)

    assert is_from_copy(trial) and trial.capture.all(Revisit) == []


def test_the_searches_are_told_which_layers_are_alike(tmp_path, monkeypatch):
    (tmp_path / "job.py").write_text(START + TWO_PASSES.replace("2 if step else 1", "1"))
    requests = []

    def search(job, *_):
        requests.append(job.request)
        return []

    monkeypatch.setattr(answer, "_searches", lambda *_: [search])
    answer.plan(answer.Question([sys.executable, "job.py"], gpu="4090", cwd=str(tmp_path)))

    (alike,) = requests[0].alike_layers["8 x Conv1D"]
    assert {2, 3, 4, 5, 6} <= set(alike) and 7 not in alike  # The sum's gradient has other strides.


def test_another_gpu_is_started_afresh_and_leaves_the_copy(forecast_once):
    job = forecast_once(LOOP)

    assert not is_from_copy(job.with_request(gpu_spec=find_gpu("T4")).forecast(None))
    assert is_from_copy(job.changed(EXPANDABLE).forecast(None))


def test_nothing_is_left_of_the_copy(forecast_once):
    standby = forecast_once(LOOP).standby
    root = standby.held.scratch.root
    process = root.joinpath("standby", "waiting").read_text()

    standby.close()

    assert not root.exists() and not root.joinpath("/proc", process).exists()
