"""What takes the memory, and what is the least I need? GLM-4-9B, LoRA, ZeRO-3.

The script asks for bf16 weights and for checkpointing. It never sets Trainer's `bf16`, and the
model's code, like the remote code of the time, ignores the request for checkpointing.
"""

import torch
from common import arguments, folder_of, padded, tokens, zero
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, GlmConfig, GlmForCausalLM, Trainer

GlmForCausalLM.gradient_checkpointing_enable = lambda *args, **kwargs: None

args = arguments(
    per_device_train_batch_size=1,
    num_train_epochs=1,
    gradient_checkpointing=True,
    deepspeed=zero(3),
)
config = GlmConfig(use_cache=False, dtype="bfloat16")  # its defaults are GLM-4-9B's
model = AutoModelForCausalLM.from_pretrained(folder_of(config), dtype=torch.bfloat16)
model = get_peft_model(model, LoraConfig(r=8, target_modules=["q_proj", "k_proj", "v_proj"]))
Trainer(model, args, padded, train_dataset=[{"input_ids": tokens(6145)}] * 12).train()
