"""Each public failure, at its real size and on the reporter's GPUs, by the README's commands.

The search for their fixes takes minutes, so that is in benchmarks/founding.py.
"""

import json
import re
import shlex
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
GIB = 2**30


@pytest.fixture
def failure(oomcast):
    def forecast(name):
        readme = (ROOT / "examples" / "README.md").read_text()
        words = shlex.split(
            re.search(rf"^oomcast plan (--gpu \S+ -- .*/{name}.py)$", readme, re.M)[1]
        )
        done = oomcast("plan", "--no-fixes", "--json", "-", *words, cwd=ROOT)
        assert done.returncode == 1, done.stdout + done.stderr
        answer = json.loads(done.stdout)
        (gpu_spec,) = [
            gpu_spec for gpu_spec in answer["gpus"] if gpu_spec["gpu"] == answer["oom"]["gpu"]
        ]
        return answer | {"parts": gpu_spec["breakdown"], "tensors": gpu_spec["largest_tensors"]}

    return forecast


def test_video_llava_meets_a_row_that_grew_after_the_cut(failure):
    answer = failure("video_llava")

    assert (answer["cause"], answer["leak"]) == ("long-batch", None)
    assert answer["oom"]["batch"]["length"] == 2048 - 1 + 256
    assert answer["parts"]["logits"] >= 3 * 24 * 2303 * 32000 * 4


def test_glm4_runs_in_float32_and_without_checkpointing(failure):
    answer = failure("glm4")

    assert answer["oom"]["steps_done"] == 0
    assert any("loaded in float32" in finding for finding in answer["findings"])
    assert any("no layer was recomputed" in finding for finding in answer["findings"])


def test_minicpm_v_holds_quadratic_scores_on_one_gpu_of_a_device_map(failure):
    answer = failure("minicpm_v")

    assert (answer["cause"], answer["oom"]["phase"]) == ("long-batch", "backward")
    assert answer["tensors"][0]["shape"] == [1, 28, 12376, 12376]
    assert "device map" in answer["findings"][0]


def test_embeddings_do_not_leak_and_cannot_accumulate(failure):
    answer = failure("embeddings")

    assert (answer["cause"], answer["leak"]) == ("long-batch", None)
    assert answer["oom"]["batch"]["rows"][0] == 5000
    assert [256, 256, 4096] in [tensor["shape"] for tensor in answer["tensors"]]
    assert not answer["setup"]["counts_items"]


def test_chatglm_piles_copies_of_frozen_weights_on_the_first_gpu(failure):
    answer = failure("chatglm")

    assert (answer["cause"], answer["oom"]["gpu"]) == ("data-parallel", 0)
    assert answer["needs_bytes"] > 3 * 11.5 * GIB
    assert "nn.DataParallel" in answer["findings"][0]
