"""`oomcast run` guards the update of a trainer that generates its batches, or says it cannot."""

import json
from pathlib import Path

import pytest
import torch

JOB = Path(__file__).parents[1] / "forecast" / "rollout_jobs.py"
OPTIONS = {
    "real": True,
    "lora": False,
    "lengths": [120, 100] * 4,
    "sizes": {
        "vocab_size": 400,
        "num_hidden_layers": 4,
        "intermediate_size": 4096,
        "hidden_size": 64,
    },
    "per_device_train_batch_size": 8,
    "gradient_accumulation_steps": 2,
    "num_generations": 4,
    "max_completion_length": 4,
    "gradient_checkpointing": False,
    "optim": "sgd",
    "learning_rate": 0.1,
}


@pytest.fixture
def train(oomcast, tmp_path):
    def run(name, *flags, **options):
        folder, summary = tmp_path / name, tmp_path / f"{name}.json"
        job = ["python", JOB, folder, json.dumps(OPTIONS | options)]
        env = {"XDG_CACHE_HOME": str(tmp_path)}
        done = oomcast(
            "run", "--virtual-gpu", "4090", "--json", summary, *flags, "--", *job, env=env
        )
        weights = torch.load(folder / "end.pt") if done.returncode == 0 else None
        return done, weights

    return run


def test_an_update_that_does_not_fit_ends_with_the_same_weights(train):
    limit = ["--memory-limit", "420MiB"]
    _, start = train("start", "--watch-only", learning_rate=0)
    _, plain = train("plain", "--watch-only")
    failed, _ = train("failed", "--watch-only", *limit)
    done, guarded = train("guarded", *limit)

    assert "CUDA out of memory" in failed.stderr and "training_step" in failed.stderr
    assert done.returncode == 0, done.stderr
    moved = max((plain[name] - start[name]).abs().max() for name in plain)
    assert moved > 1e-3
    assert max((plain[name] - guarded[name]).abs().max() for name in plain) < moved * 1e-3


def test_an_update_that_keeps_state_is_only_watched(train):
    done, _ = train("adaptive", use_adaptive_entropy=True, entropy_coef=0.01, max_steps=1)

    assert done.returncode == 0 and "The job is only watched." in done.stderr
