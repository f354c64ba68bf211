# The settings of TRL's LoRA example, on a local model and dataset.
model_name_or_path: Qwen3-8B
dtype: bfloat16
use_peft: true
lora_r: 32
lora_alpha: 16
dataset_name: data/chats
per_device_train_batch_size: 2
gradient_accumulation_steps: 8
num_train_epochs: 1
learning_rate: 2.0e-4
report_to: none
output_dir: out
save_steps: 50
save_total_limit: 1
