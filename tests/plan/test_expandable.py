"""Expandable segments are tried by a replay, which answers as a launch with them does."""

import sys

import pytest

from oomcast.common.capture.request import Request
from oomcast.common.catalog.gpus import find_gpu
from oomcast.frontend.plan.expandable import with_expandable_segments
from oomcast.frontend.plan.job import Job

# The tensor that it keeps lies in the segment of one that it has freed, and so pins all of that.
SCRIPT = """
import os, torch
{before}
model = torch.nn.Linear(64, 64).cuda()
optimizer = torch.optim.SGD(model.parameters(), 0.1)
torch.empty(2**30, dtype=torch.uint8, device="cuda")
kept = torch.empty(2**25, dtype=torch.uint8, device="cuda")
for step in range(4):
    large = torch.empty(3 * 2**29, dtype=torch.uint8, device="cuda")
    model(torch.ones(8, 64).cuda()).sum().backward()
    optimizer.step()
    {during}
    del large
"""


def job_for(tmp_path, before="", during=""):
    (tmp_path / "job.py").write_text(SCRIPT.format(before=before, during=during))
    request = Request(gpu_spec=find_gpu("T4"), memory_limit=2**31, tries_expandable=True)
    return Job([sys.executable, "job.py"], request, cwd=str(tmp_path))


def test_the_replay_gives_the_figures_of_a_launch(tmp_path):
    job = job_for(tmp_path)

    plain = job.forecast(None)
    launched = job.changed({"allocator": "expandable_segments:True"}).forecast(None)

    replayed = with_expandable_segments(plain)
    assert (plain.verdict, replayed.verdict, launched.verdict) == ("oom", "fits", "fits")
    assert (replayed.usages, replayed.setup) == (launched.usages, launched.setup)


@pytest.mark.parametrize(
    "lines",
    [
        {"before": "os.environ.pop('PYTORCH_CUDA_ALLOC_CONF', None)"},
        {"before": "os.environ['PYTORCH_CUDA_ALLOC_CONF'] = 'roundup_power2_divisions:4'"},
        {"during": "torch.cuda.mem_get_info()"},
    ],
    ids=["drops the setting", "has its own", "looks at the free memory"],
)
def test_a_job_that_could_notice_the_setting_must_be_launched_with_it(tmp_path, lines):
    plain = job_for(tmp_path, **lines).forecast(None)

    assert plain.verdict == "oom" and with_expandable_segments(plain) is None
