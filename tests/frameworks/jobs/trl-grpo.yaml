# GRPO with LoRA and TRL's defaults, on a local model and dataset.
model_name_or_path: Qwen2.5-7B
dtype: bfloat16
use_peft: true
lora_r: 16
dataset_name: data/problems
reward_funcs: [think_format_reward]
per_device_train_batch_size: 8
gradient_accumulation_steps: 2
num_generations: 8
max_completion_length: 1024
beta: 0.04
max_steps: 500
report_to: none
output_dir: out
save_steps: 200
save_total_limit: 1
