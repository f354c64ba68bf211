# The settings of ms-swift's LoRA example, on a local model and dataset.
model: Qwen3-8B
torch_dtype: bfloat16
tuner_type: lora
lora_rank: 8
lora_alpha: 32
target_modules: all-linear
dataset: data/alpaca.jsonl
split_dataset_ratio: 0.0
max_length: 2048
system: You are a helpful assistant.
dataloader_num_workers: 4
dataset_num_proc: 4
per_device_train_batch_size: 1
gradient_accumulation_steps: 8
num_train_epochs: 1
learning_rate: 1.0e-4
warmup_ratio: 0.05
logging_steps: 5
output_dir: out
add_version: false
save_steps: 50
save_total_limit: 2
