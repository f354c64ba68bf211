"""Why does memory keep growing? Vicuna-7B with a vision tower, LoRA, ZeRO-2 with offload.

Text is cut to 2,048 tokens, and then the image's one placeholder becomes 256.
"""

import random

import torch
from common import arguments, folder_of, padded, tokens, zero
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForImageTextToText, LlavaConfig, Trainer

IMAGE, IMAGE_TOKENS, CUT = 32000, 256, 2048
CONFIG = LlavaConfig(
    text_config={"model_type": "llama", "vocab_size": 32064},  # Llama's defaults are Vicuna's
    vision_config={
        "model_type": "clip_vision_model", "hidden_size": 1024, "intermediate_size": 4096,
        "num_hidden_layers": 24, "num_attention_heads": 16, "image_size": 224, "patch_size": 14,
    },
    image_token_index=IMAGE,
)  # fmt: skip


def collate(lengths):
    image = torch.full((IMAGE_TOKENS,), IMAGE)
    rows = [{"input_ids": torch.cat([image, tokens(min(n, CUT) - 1)])} for n in lengths]
    return padded(rows) | {"pixel_values": torch.ones(len(rows), 3, 224, 224)}


args = arguments(
    per_device_train_batch_size=24,
    num_train_epochs=1,
    bf16=True,
    gradient_checkpointing=True,
    deepspeed=zero(2, offload_optimizer={"device": "cpu"}),
)
model = AutoModelForImageTextToText.from_pretrained(folder_of(CONFIG), dtype=torch.bfloat16)
model = get_peft_model(model, LoraConfig(r=128, target_modules=r".*language_model.*_proj"))
chance = random.Random(0)
lengths = [chance.randint(40, 350) for _ in range(30 * 96)]
lengths[1000] = lengths[2000] = 3000  # two long conversations
Trainer(model, args, collate, train_dataset=lengths).train()
