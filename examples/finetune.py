"""An ordinary fine-tuning script: Trainer and LoRA on a small chat dataset."""

import json
from dataclasses import dataclass
from pathlib import Path

from peft import LoraConfig, get_peft_model
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    DataCollatorForSeq2Seq,
    HfArgumentParser,
    Trainer,
    TrainingArguments,
)


@dataclass
class Inputs:
    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct"
    data: str = str(Path(__file__).with_name("chat.jsonl"))


def tokenized(path, tokenizer):
    for line in Path(path).read_text(encoding="utf-8").splitlines():
        chat = tokenizer.apply_chat_template(json.loads(line)["messages"], tokenize=False)
        row = tokenizer(chat, add_special_tokens=False)
        yield {**row, "labels": row["input_ids"]}


def main():
    inputs, arguments = HfArgumentParser((Inputs, TrainingArguments)).parse_args_into_dataclasses()
    tokenizer = AutoTokenizer.from_pretrained(inputs.model)
    model = AutoModelForCausalLM.from_pretrained(inputs.model, dtype="bfloat16")
    adapter = LoraConfig(r=16, target_modules="all-linear", task_type="CAUSAL_LM")
    trainer = Trainer(
        model=get_peft_model(model, adapter),
        args=arguments,
        train_dataset=list(tokenized(inputs.data, tokenizer)),
        data_collator=DataCollatorForSeq2Seq(tokenizer),
    )
    trainer.train()
    trainer.save_model()


if __name__ == "__main__":
    main()
