"""Real frameworks and stacks, each in its own environment. Run by `make test-frameworks`."""

import json
import os
import shlex
import subprocess

import pytest
import yaml
from frameworks import environments, workspace

GIB = 2**30
TRAINER = "python trainer.py --output_dir out --bf16 --num_train_epochs 1 --report_to none"
TRAINER += " --gradient_checkpointing --save_steps 100 --save_total_limit 1"
# Each job's environment and command.
JOBS = {
    "llama-factory-sft": ("llama-factory", "llamafactory-cli train llama-factory-sft.yaml"),
    "llama-factory-dpo": ("llama-factory", "llamafactory-cli train llama-factory-dpo.yaml"),
    "llama-factory-vision": ("llama-factory", "llamafactory-cli train llama-factory-vision.yaml"),
    "ms-swift-sft": ("ms-swift", "swift sft ms-swift-sft.yaml"),
    "trl-sft": ("trl", "trl sft --config trl-sft.yaml"),
    "trl-dpo": ("trl", "trl dpo --config trl-dpo.yaml"),
    "axolotl-sft": ("axolotl", "axolotl train axolotl-sft.yaml"),
    "unsloth-sft": ("unsloth", "python unsloth_sft.py 16"),
    "unsloth-2024-sft": ("unsloth-2024", "python unsloth_sft.py 16"),
    "lightning-lora": ("lightning", "python lightning_lora.py"),
    "torch-2.0": ("torch-2.0", f"{TRAINER} --per_device_train_batch_size 2"),
    "oldest": ("oldest", f"{TRAINER} --per_device_train_batch_size 2"),
    "newest": ("newest", f"{TRAINER} --per_device_train_batch_size 2"),
}
TRL_GRPO = "trl grpo --config trl-grpo.yaml"
# Jobs that generate their batches. Those whose names end in `vllm` share the GPU with an engine.
ONLINE_JOBS = {
    "trl-grpo": ("trl", TRL_GRPO),
    "trl-grpo-vllm": ("trl", f"{TRL_GRPO} --use_vllm --vllm_mode colocate"),
    "ms-swift-grpo-vllm": ("ms-swift", "swift rlhf ms-swift-grpo.yaml"),
    "unsloth-grpo": ("unsloth", "python unsloth_grpo.py"),
    "unsloth-grpo-vllm": ("unsloth", "python unsloth_grpo.py vllm"),
}
# What makes a job too large for a 24 GiB GPU.
GREEDY = {
    "llama-factory-sft": {"per_device_train_batch_size": 8, "gradient_accumulation_steps": 1},
    "ms-swift-sft": {"per_device_train_batch_size": 8, "gradient_accumulation_steps": 1},
    "trl-sft": {"per_device_train_batch_size": 32, "gradient_accumulation_steps": 1},
    "axolotl-sft": {"micro_batch_size": 4, "gradient_accumulation_steps": 1},
}


@pytest.fixture
def folder(tmp_path):
    return workspace.create(tmp_path / "work")


@pytest.fixture
def plan(oomcast, folder):
    def run(environment, *words, env=None):
        path = f"{environments.build(environment) / 'bin'}{os.pathsep}{os.environ['PATH']}"
        env, before = {"PATH": path, **(env or {})}, os.times()
        options = ["--json", "-", "--time-budget", "900"]  # so that a slow machine covers it all
        done = oomcast("plan", *options, *words, env=env, cwd=folder, timeout=3600)
        after = os.times()
        assert done.returncode in (0, 1), done.stdout + done.stderr
        cpu = sum(after[2:4]) - sum(before[2:4])
        return json.loads(done.stdout) | {"time": f"{after[4] - before[4]:.0f} | {cpu:.0f}"}

    return run


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def table_row(job, answer):
    versions = "torch {torch}, transformers {transformers}".format(**answer["setup"]["versions"])
    peak = answer["gpus"][0]["peak_allocated"] / GIB
    return f"| {job} | {versions} | {answer['coverage']['steps']} | {peak:.1f} | {answer['time']} |"


@pytest.mark.parametrize("job", JOBS)
def test_its_own_command_is_forecast_and_changes_no_file(plan, folder, job, record_property):
    environment, command = JOBS[job]
    before = contents(folder)

    answer = plan(environment, "--gpu", "A100-80GB", "--no-fixes", "--", *command.split())

    [gpu], coverage = answer["gpus"], answer["coverage"]
    assert answer["verdict"] == "fits"
    assert 14.5 * GIB < gpu["breakdown"]["weights"] < 16.5 * GIB  # 8 billion, at two bytes each
    assert gpu["breakdown"]["optimizer"] > 0
    assert gpu["peak_allocated"] > gpu["breakdown"]["weights"] + GIB / 2
    assert coverage["steps"] == coverage["total_steps"] > 10
    assert contents(folder) == before
    record_property("result", table_row(job, answer))


@pytest.mark.parametrize("job", ONLINE_JOBS)
def test_grpo_is_forecast_to_its_last_step(plan, folder, job, record_property):
    environment, command = ONLINE_JOBS[job]
    before = contents(folder)

    answer = plan(environment, "--gpu", "A100-80GB", "--no-fixes", "--", *command.split())

    coverage, rollout = answer["coverage"], answer["rollout"]
    assert answer["verdict"] == "fits"
    assert coverage["steps"] == coverage["total_steps"] >= 2 * coverage["executed"]
    assert rollout["generations"] >= 4 and rollout["completion"] >= 512 and rollout["prompt"] > 300
    assert (answer["engine"] is not None) == job.endswith("vllm")
    assert contents(folder) == before
    record_property("result", table_row(job, answer))


@pytest.mark.parametrize("share", [0.1, 0.9])
@pytest.mark.parametrize("framework", ["trl", "ms-swift"])
def test_a_wrong_share_gets_one_that_fits_once_pasted(plan, folder, framework, share):
    path = folder / f"{framework}-grpo.yaml"
    settings = yaml.safe_load(path.read_text()) | {"use_vllm": True, "vllm_mode": "colocate"}
    settings |= {"vllm_gpu_memory_utilization": share, "max_steps": 30}
    path.write_text(yaml.safe_dump(settings))

    answer = plan(framework, "--gpu", "A100-80GB", path.name)
    assert (answer["verdict"], answer["cause"]) == ("oom", "rollout-engine")
    keys = yaml.safe_load("\n".join(answer["fixes"][0]["paste"]))
    assert keys == {"vllm_gpu_memory_utilization": answer["engine"]["recommended_share"]}
    path.write_text(yaml.safe_dump(settings | keys))

    assert plan(framework, "--gpu", "A100-80GB", "--no-fixes", path.name)["verdict"] == "fits"


@pytest.mark.parametrize("job", GREEDY)
def test_a_fix_fits_once_pasted_into_the_file(plan, folder, job, record_property):
    environment, path = JOBS[job][0], folder / f"{job}.yaml"
    settings = yaml.safe_load(path.read_text()) | GREEDY[job]
    path.write_text(yaml.safe_dump(settings))
    workspace.write_data(folder / "data", rows=128)

    answer = plan(environment, "--gpu", "4090", path.name)
    assert answer["verdict"] == "oom"
    lines = next(fix["paste"] for fix in answer["fixes"] if ": " in fix["paste"][0])
    exports = [shlex.split(line)[1] for line in lines if line.startswith("export ")]
    keys = yaml.safe_load("\n".join(line for line in lines if not line.startswith("export ")))
    path.write_text(yaml.safe_dump(settings | keys))

    variables = dict(export.split("=", 1) for export in exports)
    assert plan(environment, "--gpu", "4090", "--no-fixes", path.name, env=variables)["fits"]
    record_property("result", f"{job} with {GREEDY[job]} fits with {lines}")


@pytest.mark.parametrize("environment", ["unsloth", "unsloth-2024"])
def test_unsloth_gets_the_4_bit_weights_that_it_asks_for(plan, environment):
    answer = plan(environment, "--gpu", "T4", "--no-fixes", "--", "python", "unsloth_sft.py")

    assert answer["fits"] and not answer["findings"]
    assert 5 * GIB < answer["gpus"][0]["breakdown"]["weights"] < 6 * GIB


@pytest.mark.parametrize("environment", ["oldest", "unsloth-2024", "llama-factory", "newest"])
def test_saved_tensors_stay_on_the_gpu_through_a_garbage_collection(plan, environment):
    answer = plan(environment, "--gpu", "T4", "--", "python", "save_and_collect.py")

    assert answer["verdict"] == "fits" and answer["coverage"]["steps"] == 3


@pytest.mark.parametrize("environment", ["oldest", "newest"])
def test_tensors_that_require_gradients_can_be_gathered(plan, environment):
    command = ["torchrun", "--nproc_per_node", "2", "gather.py"]

    assert plan(environment, "--gpu", "2xT4", "--", *command)["verdict"] == "fits"


@pytest.mark.parametrize("environment", ["llama-factory", "newest"])
def test_scan_expands_video_as_the_processor_does(oomcast, folder, environment):
    python = environments.build(environment) / "bin" / "python"
    expected = int(subprocess.check_output([python, "video.py"], cwd=folder))
    words = ["video.jsonl", "--model", "Qwen2.5-VL-7B-Instruct", "--python", python, "--json", "-"]
    assert json.loads(oomcast("scan", *words, cwd=folder).stdout)["lengths"]["max"] == expected


def test_scan_works_with_the_oldest_tokenizer(oomcast, folder):
    words = ["data/alpaca.jsonl", "--model", "Qwen3-8B", "--cutoff", "512", "--json", "-"]
    python = environments.build("oldest") / "bin" / "python"
    old = oomcast("scan", *words, "--python", python, cwd=folder)
    assert json.loads(old.stdout) == json.loads(oomcast("scan", *words, cwd=folder).stdout)
