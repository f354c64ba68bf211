"""Time and memory of a whole-run forecast: Llama 2 7B with LoRA, on uneven tokenized rows.

python benchmarks/whole_run.py [STEPS ...]      (7000 and 70000 unless told)
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

BATCH = 4


def job(steps: int, folder: str) -> None:
    import peft
    import torch
    import transformers
    from torch.nn.utils.rnn import pad_sequence

    torch.manual_seed(0)
    lengths = torch.empty(steps * BATCH).log_normal_(5.8, 0.6).clamp(16, 4096).long().tolist()
    tokens = torch.randint(10, 1000, (4096,))

    def collate(lengths: list[int]) -> dict[str, torch.Tensor]:
        ids = pad_sequence([tokens[:length] for length in lengths], batch_first=True)
        mask = ids > 0
        labels = ids.masked_fill(~mask, -100)
        return {"input_ids": ids, "attention_mask": mask.long(), "labels": labels}

    transformers.LlamaConfig(use_cache=False, max_position_embeddings=4096).save_pretrained(folder)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16)
    adapter = peft.LoraConfig(r=16, target_modules="all-linear", task_type="CAUSAL_LM")
    arguments = transformers.TrainingArguments(
        folder,
        num_train_epochs=1,
        per_device_train_batch_size=BATCH,
        gradient_checkpointing=True,
        bf16=True,
        report_to="none",
        remove_unused_columns=False,
    )
    model = peft.get_peft_model(model, adapter)
    transformers.Trainer(model, arguments, collate, train_dataset=lengths).train()


def measure(steps: int) -> None:
    with tempfile.TemporaryDirectory() as folder:
        answer = Path(folder, "answer.json")
        plan = ["plan", "--gpu", "4090", "--no-fixes", "--time-budget", "7200", "--json", answer]
        command = [sys.executable, Path(__file__).resolve(), "--job", steps, Path(folder, "out")]
        began = time.monotonic()
        process = subprocess.Popen(
            [sys.executable, "-m", "oomcast", *map(str, [*plan, "--", *command])],
            stdout=subprocess.DEVNULL,
        )
        usage = os.wait4(process.pid, 0)[2]
        seconds, result = time.monotonic() - began, json.loads(answer.read_text())
    coverage, failure = result["coverage"], result["oom"]
    print(
        f"{coverage['steps']:,} of {steps:,} steps, {coverage['executed']} executed: "
        f"{seconds:.0f} s ({usage.ru_utime + usage.ru_stime:.0f} s of CPU), "
        f"largest process {usage.ru_maxrss / 1024:.0f} MiB; {result['verdict']}"
        + (f" at step {failure['steps_done'] + 1}" if failure else "")
    )


if __name__ == "__main__":
    if sys.argv[1:2] == ["--job"]:
        job(int(sys.argv[2]), sys.argv[3])
    else:
        for count in sys.argv[1:] or ("7000", "70000"):
            measure(int(count))
