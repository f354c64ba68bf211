"""Which remedies each kind of failure is offered, and how they are written down."""

import json

import pytest
from plan.toy import GIB, Toy

from oomcast.common.capture.job import Note
from oomcast.common.capture.memory import Leak, Usage
from oomcast.common.capture.request import Request
from oomcast.common.catalog.gpus import find_gpu
from oomcast.common.messages.text import text
from oomcast.frontend.plan.job import Job
from oomcast.frontend.plan.paste import mended_command, paste
from oomcast.frontend.plan.remedies import remedies
from oomcast.frontend.plan.verdict import judge

PYTHON = ["python", "train.py", "--output_dir", "o"]
TORCHRUN = ["torchrun", "--nproc_per_node=4", "train.py", "--output_dir", "o"]
FULL = {"trainable": 7 * 10**9, "lora_rank": None}


def failed(command=PYTHON, records=(), phase="forward", **setup):
    job = Job(command, Request(gpu_spec=find_gpu("4090")))
    toy = Toy(weights=20 * GIB, setup=setup, records=list(records))
    result = judge(toy(command, job.request))
    result.fullest.peak.phase = phase
    return job, result


@pytest.mark.parametrize(
    ("given", "offered"),
    [
        ({"attention": "eager"}, {"attention": "sdpa"}),
        (
            {"attention": "eager", "versions": {"torch": "2.1.0", "transformers": "4.40.0"}},
            {"attention": "flash_attention_2"},
        ),
        ({"dtype": "float32"}, {"precision": "bf16", "dtype": "bfloat16"}),
        (FULL, {"optimizer": "adamw_bnb_8bit"}),
        (FULL, {"lora": 16}),
        (FULL, {"lora": 16, "quantization": "4bit"}),
        ({"phase": "evaluation"}, {"eval_batch_size": 1, "eval_accumulation": 1}),
        ({"records": [Leak(0, GIB, holder="T.history (list)")]}, {"release": "T.history"}),
        ({"parallelism": "zero2", "world_size": 4}, {"zero": 3}),
        ({"parallelism": "zero3", "world_size": 4}, {"zero": 3, "offload": "all"}),
        (
            {"parallelism": "fsdp2", "world_size": 4, "accumulation": 2},
            {"gpus": 8, "accumulation": 1},
        ),
        ({"parallelism": "data-parallel", "records": [Usage(1, 0, 1, 1, 1, 1)]}, {"ddp": 2}),
    ],
)
def test_a_remedy_is_offered_only_where_it_applies(given, offered):
    assert offered in [remedy.changes for remedy in remedies(*failed(**given))]
    assert offered not in [remedy.changes for remedy in remedies(*failed())]


def test_checkpointing_is_not_offered_to_a_job_that_asks_for_it_to_no_effect():
    finding = Note("finding", text("findings.checkpointing"), ignored_setting="checkpointing")

    assert "checkpointing" in [remedy.fix.id for remedy in remedies(*failed())]
    assert "checkpointing" not in [remedy.fix.id for remedy in remedies(*failed(records=[finding]))]


@pytest.mark.parametrize(
    ("command", "changes", "mended"),
    [
        (
            PYTHON,
            {"ddp": 4},
            "python -m torch.distributed.run --nproc_per_node 4 train.py --output_dir o",
        ),
        (PYTHON, {"gpus": 1}, "CUDA_VISIBLE_DEVICES=0 python train.py --output_dir o"),
        (TORCHRUN, {"gpus": 8}, "torchrun --nproc_per_node 8 train.py --output_dir o"),
        (
            [*PYTHON, "--per_device_train_batch_size=4", "--fp16", "--seed", "1"],
            {"batch_size": 1, "precision": "bf16"},
            "python train.py --output_dir o --seed 1 --per_device_train_batch_size 1"
            " --bf16 true --fp16 false",
        ),
    ],
)
def test_the_mended_command(command, changes, mended):
    assert mended_command(*failed(command), changes) == mended.split()


def test_a_higher_stage_is_written_for_the_deepspeed_config():
    job, result = failed(TORCHRUN, parallelism="zero2", world_size=4)

    (line,) = paste(job, result, {"zero": 3})

    assert json.loads(f"{{{line}}}")["zero_optimization"]["stage"] == 3
    assert mended_command(job, result, {"zero": 3}) is None


@pytest.mark.parametrize(
    ("program", "content", "lines"),
    [
        (
            "llamafactory-cli",
            "model_name_or_path: m",
            ["per_device_train_batch_size: 1", "cutoff_len: 512"],
        ),
        ("axolotl", "base_model: m", ["micro_batch_size: 1", "sequence_len: 512"]),
    ],
)
def test_a_fix_for_a_file_is_in_its_own_keys(tmp_path, program, content, lines):
    (path := tmp_path / "train.yaml").write_text(content)

    found = paste(*failed([program, "train", str(path)]), {"batch_size": 1, "max_length": 512})

    assert found == lines


def test_a_key_that_the_command_line_gives_is_fixed_there_and_not_in_the_file(tmp_path):
    (path := tmp_path / "train.yaml").write_text("model_name_or_path: m")
    command = ["llamafactory-cli", "train", str(path), "cutoff_len=4096"]

    found = paste(*failed(command), {"batch_size": 1, "max_length": 512})

    assert found == ["per_device_train_batch_size: 1", "cutoff_len=512"]


def test_axolotl_is_offered_only_what_its_file_can_say_and_its_packing_counts(tmp_path):
    (path := tmp_path / "train.yaml").write_text("base_model: m\nsample_packing: true")

    found = {
        r.fix.id: r for r in remedies(*failed(["axolotl", "train", str(path)], (), "evaluation"))
    }

    assert [id for id in found if id.startswith("eval")] == ["eval_batch"]
    assert found["smaller_batch"].impact


@pytest.mark.parametrize(
    ("framework", "changes", "lines"),
    [
        (
            "unsloth",
            {"batch_size": 1, "max_length": 512},
            [
                "SFTConfig(..., per_device_train_batch_size=1)",
                "from_pretrained(..., max_seq_length=512)",
            ],
        ),
        (
            "lightning",
            {"batch_size": 1, "accumulation": 8, "precision": "bf16"},
            [
                "Trainer(..., accumulate_grad_batches=8, precision='bf16-mixed')",
                "DataLoader(..., batch_size=1)",
            ],
        ),
    ],
)
def test_a_script_is_mended_in_its_librarys_terms(framework, changes, lines):
    assert paste(*failed(framework=framework, takes_flags=False), changes) == lines


def test_the_guard_is_not_offered_to_unsloth():
    offered = {
        name: [remedy.fix.id for remedy in remedies(*failed(framework=name))]
        for name in ("trainer", "unsloth")
    }

    assert "run" in offered["trainer"] and "run" not in offered["unsloth"]
