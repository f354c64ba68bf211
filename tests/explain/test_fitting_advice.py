"""The advice of `explain` suits the job: its framework, its releases and what it already does."""

import shlex
import subprocess

import pytest
from explain.made import LOSS, MLP, STEP, advice, answer, bar, frames, oom, pasted, small

from oomcast.common.catalog.frameworks import FRAMEWORKS
from oomcast.frontend.explain.own_keys import OWN_KEYS
from oomcast.frontend.fixes.table import FIXES

LOGITS = bar(0) + LOSS + oom("4.64 GiB", 20.0, 0.4, 2.6)
EARLY = bar(0) + MLP + small()
LOADING = "transformers/modeling_utils.py:from_pretrained"
FRAGMENTED = oom("1.00 GiB", 16.0, 6.5, 0.5)


@pytest.mark.parametrize(
    ("log", "line"),
    [
        (
            "from unsloth import FastLanguageModel\nmax_seq_length = 4000\n" + LOGITS,
            "from_pretrained(..., max_seq_length=3000)",
        ),
        (
            frames("verl/workers/actor/dp_actor.py:forward:logits.div_(t)") + oom("9.00 GiB"),
            "actor_rollout_ref.model.use_fused_kernels=True",
        ),
        ("torchrun pretrain_gpt.py --micro-batch-size 4\n" + small(), "--micro-batch-size 2"),
        ("megatron sft --micro_batch_size 4\n" + small(), "--micro_batch_size 2"),
        ("python train_dreambooth.py --train_batch_size=4\n" + EARLY, "--train_batch_size 2"),
        ("python flux_train_network.py --blocks_to_swap 9\n" + small(), "--blocks_to_swap 22"),
        ("[INFO:swift] Start time\n" + LOGITS, "--use_liger_kernel true"),
        ("- llamafactory version: 0.9.3\n" + LOGITS, "enable_liger_kernel: true"),
        (
            FRAGMENTED.replace("CUDA", "NPU"),
            "export PYTORCH_NPU_ALLOC_CONF=expandable_segments:True",
        ),
    ],
)
def test_fixes_are_in_the_keys_of_the_framework_that_the_log_shows(log, line):
    assert line in pasted(log)


def test_another_ranks_traceback_shows_the_framework():
    log = f"[rank1]: {oom('4.64 GiB')}" + '[rank2]:   File "/src/swift/llm/sft.py", line 5, in f\n'

    assert "--per_device_train_batch_size 1" in pasted(log)


def test_every_own_key_belongs_to_a_known_framework_and_fix():
    assert OWN_KEYS.keys() <= FRAMEWORKS.keys()
    assert {id for rows in OWN_KEYS.values() for id in rows} <= FIXES.keys()


@pytest.mark.parametrize(
    ("frame", "words"),
    [
        ("bitsandbytes/nn/modules.py:to", "4 bits"),
        ("torch/distributed/fsdp/_init_utils.py:_move_module", "Shard the weights"),
    ],
)
def test_what_the_frames_show_to_be_on_is_not_advised(frame, words):
    assert words in advice(frames(LOADING) + small())
    assert words not in advice(frames(LOADING, frame) + small())


def test_attention_gets_the_next_better_kernel_first():
    def first_fix(source):
        return answer(frames(*STEP, f"model.py:forward:{source}") + oom("9.00 GiB"))["fixes"][0]

    assert first_fix("w = softmax(attn_weights)")["what"].startswith("Use a fused attention")
    assert first_fix("scaled_dot_product_attention(q)")["what"].startswith("Use FlashAttention")
    assert "ttention" not in first_fix("flash_attn_func(q, attention_mask)")["what"]


def test_what_a_release_lacks_is_not_advised():
    assert "expandable" in advice("torch 2.1.0\n" + FRAGMENTED)
    assert "expandable" not in advice("torch 2.0.1\n" + FRAGMENTED)
    assert "fused or chunked loss" not in advice("transformers 4.41.2\n" + LOGITS)


def test_a_diffusion_model_gets_no_advice_about_text():
    found = advice("python sdxl_train.py --train_batch_size 2\n" + bar(40) + small())

    assert "resolution" in found
    assert not [words for words in ("Truncate", "longest rows", "blocks") if words in found]


def test_weights_that_have_loaded_are_not_said_to_be_too_large():
    found = answer("python t.py --model_name_or_path meta-llama/Llama-3.1-70B\n" + EARLY)

    assert found["causes"][0]["id"] == "activations"


def test_deepspeed_in_bf16_has_its_weights_in_16_bits_already():
    log = "python t.py --bf16 true {}\n" + frames(LOADING) + small()

    assert "16 bits" in advice(log.format(""))
    assert "16 bits" not in advice(log.format("--deepspeed zero3.json"))


@pytest.mark.parametrize(
    ("settings", "offered"),
    [
        ("zero_stage: 3\noffload_optimizer_device: cpu\n", True),
        ("zero_stage: 3\noffload_param_device: cpu\n", False),
        ("deepspeed: ds_z3_offload_config.json\n", False),
    ],
)
def test_offloading_the_optimizer_does_not_count_as_offloading_the_weights(settings, offered):
    assert ("Offload the shards" in advice(settings + frames(LOADING) + small())) == offered


def test_more_gpus_are_futile_only_without_sharding():
    log = frames(*STEP, "torch/optim/adam.py:step") + small()

    assert "More GPUs" in str(answer(log)["futile"])
    assert "More GPUs" not in str(answer("--fsdp full_shard\n" + log)["futile"])
    assert "Use more GPUs" in advice("--fsdp full_shard\n" + log)


def test_a_smaller_batch_is_named_wherever_the_cause_is_only_a_guess():
    assert answer(small())["causes"][0]["id"] == "weights"
    assert "smaller batch" in advice(small())


def test_a_missing_bf16_comes_first():
    command = "python t.py --per_device_train_batch_size 2 --learning_rate 1e-4 --output_dir out\n"

    assert pasted(command + EARLY)[0].startswith("--bf16 true")


@pytest.mark.parametrize(
    "log",
    [
        "python -m sglang.launch_server --mem-fraction-static 0.7\n" + EARLY,
        "python -m verl.trainer.main_ppo\n" + EARLY,
        "python -m openrlhf.cli.train_sft\n" + EARLY,
        "torchrun pretrain_gpt.py\n" + EARLY,
        EARLY.replace("CUDA", "NPU"),
        MLP + "RuntimeError: MPS backend out of memory\n",
        "torch==1.12.1\n" + EARLY,
        "transformers==4.26.0\n" + EARLY,
    ],
)
def test_plan_and_run_are_offered_only_where_they_work(log):
    assert offered(answer(EARLY)) == ["oomcast plan", "oomcast run"]
    assert offered(answer(log)) == []


@pytest.mark.parametrize(
    "line",
    [
        "from unsloth import FastLanguageModel",
        "torch==2.1.2",
        "transformers==4.38.0",
        "swift rlhf --rlhf_type grpo --use_vllm true --vllm_mode server",
    ],
)
def test_some_jobs_can_be_forecast_and_not_guarded(line):
    assert offered(answer(f"{line}\n{EARLY}")) == ["oomcast plan"]


def offered(found):
    text = str([found["fixes"], found["command"]])
    return [name for name in ("oomcast plan", "oomcast run") if name in text]


def test_a_shell_gives_the_next_command_the_jobs_own_words():
    script = (
        'ROOT=/data\nexport DATA="$ROOT/a.json"\n'
        "python t.py --data ${DATA} --out $OUT/run --note 'a b,c'\n"
    )
    command = answer(script + EARLY)["command"].replace("oomcast", "printf '%s\\n'", 1)

    shown = subprocess.check_output(["/bin/sh", "-c", command], env={"OUT": "/o"}, text=True)

    assert shown.splitlines() == shlex.split(
        "plan --gpu 4090 -- python t.py --data /data/a.json --out /o/run --note 'a b,c'"
    )


def test_prose_is_taken_for_neither_a_model_nor_an_argument():
    found = answer("model: the small one\nI ran python t.py and it crashed.\n" + bar(40) + small())

    assert found["command"] == "oomcast plan --gpu 4090 -- python t.py"
    assert "oomcast scan DATA --model MODEL" in str(found["fixes"])


@pytest.mark.parametrize(("words", "name"), [("A100 80G", "A100-80GB"), ("A100-40GB", "A100-40GB")])
def test_the_size_of_a_gpu_is_taken_from_the_words_when_there_are_no_figures(words, name):
    assert f"--gpu {name} " in answer(f"CUDA out of memory on my {words}")["command"]
