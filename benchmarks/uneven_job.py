"""The long job of `forecast_speed.py`: Llama 2 7B with LoRA, on uneven tokenized rows.

python benchmarks/uneven_job.py STEPS FOLDER
"""

import sys

import peft
import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForCausalLM, LlamaConfig, Trainer, TrainingArguments

BATCH = 4


def main(steps: int, folder: str) -> None:
    torch.manual_seed(0)
    lengths = torch.empty(steps * BATCH).log_normal_(5.8, 0.6).clamp(16, 4096).long().tolist()
    tokens = torch.randint(10, 1000, (4096,))

    def collate(lengths: list[int]) -> dict[str, torch.Tensor]:
        ids = pad_sequence([tokens[:length] for length in lengths], batch_first=True)
        mask = ids > 0
        labels = ids.masked_fill(~mask, -100)
        return {"input_ids": ids, "attention_mask": mask.long(), "labels": labels}

    LlamaConfig(use_cache=False, max_position_embeddings=4096).save_pretrained(folder)
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16)
    adapter = peft.LoraConfig(r=16, target_modules="all-linear", task_type="CAUSAL_LM")
    arguments = TrainingArguments(
        folder,
        num_train_epochs=1,
        per_device_train_batch_size=BATCH,
        gradient_checkpointing=True,
        bf16=True,
        report_to="none",
        remove_unused_columns=False,
    )
    model = peft.get_peft_model(model, adapter)
    Trainer(model, arguments, collate, train_dataset=lengths).train()


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2])
