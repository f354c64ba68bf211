"""Does each way of using several GPUs get a forecast that covers evaluation and saving?

    python benchmarks/sharded_jobs.py [REGEX]

Each set-up trains a small Llama with Trainer on four virtual GPUs. Exits 0 if all are forecast.
"""

import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path

JOB = """
import json, sys
import peft, torch, transformers

options = json.loads(sys.argv[1])
lora, quantized = options.pop("lora", False), options.pop("quantized", False)
arguments = transformers.TrainingArguments(**{
    "output_dir": "out", "max_steps": 6, "per_device_train_batch_size": 2, "bf16": True,
    "gradient_accumulation_steps": 2, "eval_strategy": "steps", "eval_steps": 3, "save_steps": 3,
    "logging_steps": 1, **options,
})
loading = {"dtype": torch.bfloat16 if arguments.bf16 else torch.float32}
if quantized:
    loading["quantization_config"] = transformers.BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_storage=torch.bfloat16,
        bnb_4bit_compute_dtype=torch.bfloat16,
    )
model = transformers.AutoModelForCausalLM.from_pretrained("model", **loading)
if lora:
    model.enable_input_require_grads()
    adapter = peft.LoraConfig(target_modules="all-linear", task_type="CAUSAL_LM")
    model = peft.get_peft_model(model, adapter, autocast_adapter_dtype=False)
rows = [{"input_ids": torch.arange(100 + 37 * index % 400)} for index in range(96)]

def collate(rows):
    ids = torch.nn.utils.rnn.pad_sequence([row["input_ids"] + 1 for row in rows], True)
    return {"input_ids": ids, "attention_mask": (ids > 0).long(), "labels": ids}

trainer = transformers.Trainer(model, arguments, collate, rows, rows[:40])
trainer.train()
trainer.save_model()
"""
MODEL = {"model_type": "llama", "hidden_size": 2048, "intermediate_size": 5632}
MODEL |= {"num_hidden_layers": 3, "num_attention_heads": 16, "vocab_size": 32000}
CPU = {"device": "cpu", "pin_memory": True}
ADAM = {"optimizer": {"type": "AdamW", "params": {"lr": "auto"}}}
HALF = {"bf16": False, "fp16": True}


def zero(stage, extra=None, **options):
    automatic = "train_micro_batch_size_per_gpu gradient_accumulation_steps gradient_clipping"
    config = dict.fromkeys(automatic.split(), "auto")
    config |= {"bf16": {"enabled": "auto"}, "fp16": {"enabled": "auto"}}
    config["zero_optimization"] = {"stage": stage, "reduce_bucket_size": "auto", **options}
    return {"deepspeed": config | (extra or {})}


def fsdp(version, words="full_shard auto_wrap", **config):
    return {"fsdp": words, "fsdp_config": {"version": version, **config}}


GATHER = {"stage3_gather_16bit_weights_on_model_save": True}
SETUPS = {
    "ddp-checkpointing": {"gradient_checkpointing": True, "load_best_model_at_end": True},
    "ddp-fp16-lora": {**HALF, "lora": True, "ddp_find_unused_parameters": False},
    "fsdp1": fsdp(1),
    "fsdp1-offload": fsdp(1, "full_shard auto_wrap offload", activation_checkpointing=True),
    "fsdp1-qlora": {**fsdp(1, cpu_ram_efficient_loading=True), "lora": True, "quantized": True},
    "fsdp1-sharded-save": fsdp(1, "shard_grad_op auto_wrap", state_dict_type="SHARDED_STATE_DICT"),
    "fsdp2": fsdp(2, cpu_ram_efficient_loading=True, activation_checkpointing=True),
    "fsdp2-offload-lora": {**fsdp(2, "full_shard auto_wrap offload"), "lora": True},
    "fsdp2-sharded-save": fsdp(2, state_dict_type="SHARDED_STATE_DICT"),
    "zero0": zero(0),
    "zero1-fp16-fused": {**zero(1, ADAM), **HALF},
    "zero2-cpu-adam": zero(2, ADAM, offload_optimizer=CPU),
    "zero3-fp16-fused": {**zero(3, ADAM, **GATHER), **HALF},
    "zero3-offload": zero(3, ADAM, offload_optimizer=CPU, offload_param=CPU, **GATHER),
    "zero3-lora-best": {**zero(3, **GATHER), "lora": True, "load_best_model_at_end": True},
}


def forecast(folder, options):
    command = ["torchrun", "--nproc_per_node", "4", "job.py", json.dumps(options)]
    plan = [sys.executable, "-m", "oomcast", "plan", "--gpu", "A100-80GB", "--no-fixes"]
    words = [*plan, "--json", "-", "--", *command]
    done = subprocess.run(words, cwd=folder, capture_output=True, text=True)
    return json.loads(done.stdout or "{}"), done.stderr


def main():
    failed = 0
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "job.py").write_text(JOB)
        Path(folder, "model").mkdir()
        Path(folder, "model/config.json").write_text(json.dumps(MODEL))
        for name in filter(re.compile(sys.argv[1] if sys.argv[1:] else "").search, SETUPS):
            answer, errors = forecast(folder, SETUPS[name])
            phases = (answer.get("coverage") or {}).get("phases", [])
            if answer.get("verdict") != "fits" or not {"evaluation", "saving"} <= set(phases):
                failed += 1
                print(f"{name:20} FAILED {answer.get('verdict')} {phases} {errors[-300:]}")
                continue
            peak = max(gpu["peak_allocated"] for gpu in answer["gpus"])
            host = {when: size >> 20 for when, size in (answer["host_memory"] or {}).items()}
            print(f"{name:20} {peak >> 20:6,} MiB on a GPU; MiB of RAM {host}", flush=True)
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
