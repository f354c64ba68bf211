"""`plan` on jobs that share a GPU with vLLM, and on those of frameworks that it cannot forecast."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

import oomcast

ROOT = Path(__file__).parents[2]
JOB = ROOT / "tests" / "forecast" / "rollout_jobs.py"
GIB = 2**30
# One layer, with a vocabulary and a cache large enough to matter on a T4.
SIZES = {"vocab_size": 150_000, "hidden_size": 4096, "max_position_embeddings": 2**17}


@pytest.fixture
def plan(tmp_path):
    def run(share, gpu="T4", fixes=True, **options):
        engine = {"use_vllm": True, "vllm_mode": "colocate", "vllm_gpu_memory_utilization": share}
        options = {"lengths": [200, 30] * 4, "sizes": SIZES, "bf16": False, **engine, **options}
        command = ["python", str(JOB), "out", json.dumps(options)]
        return oomcast.plan(command, gpu=gpu, cwd=tmp_path, fixes=fixes)

    return run


def pasted_share(answer):
    [line] = answer["fixes"][0]["paste"]
    assert line.startswith("GRPOConfig(..., vllm_gpu_memory_utilization=")
    return float(line.rstrip(")").rpartition("=")[2])


def test_too_small_a_share_is_the_engines_fault_and_the_recommended_one_fits(plan):
    answer = plan(0.3)

    engine = answer["engine"]
    assert (answer["verdict"], answer["cause"], engine["starts"]) == (
        "oom",
        "rollout-engine",
        False,
    )
    assert "max_model_len, 131,072 tokens" in answer["causes"][0]["evidence"][0]
    assert answer["rollout"].items() >= {"prompts": 2, "generations": 2, "prompt": 200}.items()
    assert pasted_share(answer) == engine["recommended_share"]
    assert [fix["changes"] for fix in answer["fixes"][1:]] == [{"engine_length": 256}]
    assert plan(pasted_share(answer), fixes=False)["verdict"] == "fits"


def test_too_large_a_share_is_the_engines_fault_and_the_range_ends_where_it_says(plan):
    answer = plan(0.95)

    assert (answer["verdict"], answer["cause"]) == ("oom", "rollout-engine")
    assert answer["oom"]["tensor"]["module"] == "vllm.free_check"
    lowest, highest = answer["engine"]["share_range"]
    assert lowest < pasted_share(answer) < highest
    assert answer["fixes"][0]["same_training"]
    assert plan(highest, fixes=False)["fits"]
    assert plan(round(highest + 0.05, 2), fixes=False)["cause"] == "rollout-engine"


def test_a_trainer_that_is_left_too_little_gets_the_engines_fixes(plan):
    options = {"per_device_train_batch_size": 16, "lengths": [3000] * 8, "lora": False}
    answer = plan(0.6, gpu="4090", **options)

    assert (answer["cause"], answer["engine"]["starts"]) == ("rollout-engine", True)
    assert answer["oom"]["tensor"]["kind"] != "engine"
    assert answer["oom"]["batch"]["shapes"]["input_ids"] == [16, 3048]
    changed = {key for fix in answer["fixes"] for key in fix["changes"]}
    assert {"engine_share", "engine_sleep"} <= changed


def test_the_stand_in_is_within_the_mark_on_a_public_log():
    compare = [sys.executable, ROOT / "accuracy" / "vllm" / "compare.py", "Qwen2.5-72B"]
    done = subprocess.run(compare, capture_output=True, text=True)

    assert done.returncode == 0 and "1 of 1" in done.stdout, done.stdout + done.stderr


def test_a_part_of_vllm_that_is_not_modelled_is_our_limit_and_no_fits(tmp_path):
    script = "from vllm import AsyncLLMEngine; AsyncLLMEngine.from_engine_args(None)"
    answer = oomcast.plan(["python", "-c", script], gpu="T4", cwd=tmp_path)

    assert answer["verdict"] == "unknown" and answer["crash"]["ours"]
    assert "AsyncLLMEngine.from_engine_args" in answer["reasons"][0]


def test_a_job_that_does_not_need_vllm_is_not_given_it(tmp_path):
    script = "import importlib.util, torch; assert importlib.util.find_spec('vllm') is None\n"
    script += "torch.ones(8, 8).cuda() @ torch.ones(8, 8).cuda()"

    assert oomcast.plan(["python", "-c", script], gpu="T4", cwd=tmp_path)["fits"]


@pytest.mark.parametrize(
    ("command", "name"),
    [
        ("python -m verl.trainer.main_ppo data.train_files=x", "verl"),
        ("ray job submit -- python -m openrlhf.cli.train_ppo_ray", "OpenRLHF"),
        ("megatron sft --model x", "Megatron-SWIFT"),
        ("bash -c 'python -m openrlhf.cli.train_ppo_ray'", "OpenRLHF"),
        ("python -c 'import megatron.training'", "Megatron"),
        ("python -c 'import ray; ray.init()'", "Ray"),
    ],
)
def test_an_unsupported_framework_is_refused_before_it_starts_anything(tmp_path, command, name):
    (tmp_path / "megatron").mkdir()
    (tmp_path / "ray.py").write_text("def init():\n    raise SystemExit('a cluster started')\n")

    with pytest.raises(oomcast.OomcastError, match=f"^{name} is not supported yet"):
        oomcast.plan(command, gpu="T4", cwd=tmp_path)
