"""In a dry run, uploads seem to work and experiment trackers are disabled."""

import sys

from oomcast.common.capture.job import Ended
from oomcast.common.capture.request import Request
from oomcast.frontend.launch import launch

JOB = """
from huggingface_hub import HfApi, create_repo, upload_folder
import wandb
repository = create_repo("me/model", exist_ok=True).repo_id
upload_folder(repo_id=repository, folder_path=".", run_as_future=True).result()
HfApi().delete_repo(repository)
print(repository, wandb.init(mode="online"))
"""


def test_uploads_seem_to_work_and_trackers_are_disabled(tmp_path):
    (tmp_path / "wandb.py").write_text("def init(mode): return mode")
    offline = {"HF_HUB_OFFLINE": "1"}  # a request that got through would raise

    capture = launch([sys.executable, "-c", JOB], Request(), cwd=tmp_path, env=offline)

    assert capture.last(Ended).output_tail == "me/model disabled\n"
