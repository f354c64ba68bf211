"""GRPO with the settings of Unsloth's notebooks. With the argument `vllm`, an engine generates."""

import sys

from unsloth import FastLanguageModel  # isort: skip
from datasets import load_dataset
from trl import GRPOConfig, GRPOTrainer

model, tokenizer = FastLanguageModel.from_pretrained(
    "Llama-3.1-8B",
    max_seq_length=2048,
    load_in_4bit=True,
    fast_inference="vllm" in sys.argv,
    max_lora_rank=32,
    gpu_memory_utilization=0.6,
)
model = FastLanguageModel.get_peft_model(model, r=32, use_gradient_checkpointing="unsloth")


def is_right(completions, solution, **kwargs):
    pairs = zip(completions, solution, strict=True)
    return [float(turns[0]["content"] == right) for turns, right in pairs]


settings = GRPOConfig(
    output_dir="out",
    optim="adamw_8bit",
    per_device_train_batch_size=4,
    gradient_accumulation_steps=1,
    num_generations=4,
    max_completion_length=512,
    max_steps=100,
    logging_steps=1,
    report_to="none",
)
data = load_dataset("data/problems", split="train")
GRPOTrainer(
    model, processing_class=tokenizer, reward_funcs=[is_right], args=settings, train_dataset=data
).train()
