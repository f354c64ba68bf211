# The settings of axolotl's LoRA example, on a local model and dataset.
base_model: Llama-3.1-8B
adapter: lora
lora_r: 16
lora_alpha: 32
lora_dropout: 0.05
lora_target_linear: true
datasets:
  - path: data/alpaca.jsonl
    type: alpaca
val_set_size: 0.1
sequence_len: 2048
sample_packing: true
eval_sample_packing: true
micro_batch_size: 2
gradient_accumulation_steps: 2
num_epochs: 1
optimizer: adamw_8bit
learning_rate: 0.0002
lr_scheduler: cosine
warmup_ratio: 0.1
bf16: auto
gradient_checkpointing: true
attn_implementation: flash_attention_2
loss_watchdog_threshold: 5.0
loss_watchdog_patience: 3
logging_steps: 1
evals_per_epoch: 4
output_dir: out
saves_per_epoch: 1
save_total_limit: 1
