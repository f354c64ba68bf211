"""Why does memory grow out of control? An 8B vision model, LoRA, a device map over four GPUs.

Each row passes the length check while its images are one placeholder each. Then every slice of
every image becomes 64 tokens. Attention is eager, as it was on the reporter's torch 2.1.
"""

import torch
from common import arguments, folder_of, padded, tokens
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForImageTextToText, LlavaConfig, Trainer

IMAGE, SLICE_TOKENS, TEXT = 151646, 64, 216
SLICES = [20, 20, 20, 20, 144, 190]  # in each row; 144 make the reporter's 9,432 tokens
# MiniCPM-V's language model and vision tower. Small slices stand in for its resampler.
CONFIG = LlavaConfig(
    text_config={
        "model_type": "qwen2", "vocab_size": 151666, "hidden_size": 3584,
        "intermediate_size": 18944, "num_hidden_layers": 28, "num_attention_heads": 28,
        "num_key_value_heads": 4, "use_cache": False,
    },
    vision_config={
        "model_type": "siglip_vision_model", "hidden_size": 1152, "intermediate_size": 4304,
        "num_hidden_layers": 27, "num_attention_heads": 16, "image_size": 112, "patch_size": 14,
    },
    image_token_index=IMAGE,
    vision_feature_select_strategy="full",
)  # fmt: skip


def collate(slices):
    rows = [
        {"input_ids": torch.cat([torch.full((count * SLICE_TOKENS,), IMAGE), tokens(TEXT)])}
        for count in slices
    ]
    return padded(rows) | {"pixel_values": torch.ones(sum(slices), 3, 112, 112)}


args = arguments(
    per_device_train_batch_size=1,
    num_train_epochs=1,
    bf16=True,
    gradient_checkpointing=True,
    train_sampling_strategy="sequential",
)
model = AutoModelForImageTextToText.from_pretrained(
    folder_of(CONFIG), dtype=torch.bfloat16, attn_implementation="eager", device_map="auto"
)
model = get_peft_model(model, LoraConfig(r=8, target_modules=r".*language_model.*[qkv]_proj"))
Trainer(model, args, collate, train_dataset=SLICES).train()
