"""Why does it fail as soon as I use four GPUs? Prefix tuning of a frozen 6B model in fp16.

It is started with plain `python`, so Trainer wraps the model in `nn.DataParallel`.
"""

import torch
from common import arguments, folder_of, padded, tokens
from peft import PrefixTuningConfig, get_peft_model
from transformers import AutoModelForCausalLM, GPTNeoXConfig, Trainer

# ChatGLM-6B's own code is remote. This has its dimensions, and its 11.5 GiB of weights.
CONFIG = GPTNeoXConfig(
    vocab_size=130528, hidden_size=4096, intermediate_size=16384, num_hidden_layers=28,
    num_attention_heads=32, tie_word_embeddings=True,
)  # fmt: skip

args = arguments(per_device_train_batch_size=1, num_train_epochs=1)
model = AutoModelForCausalLM.from_pretrained(folder_of(CONFIG), dtype=torch.float16)
model = get_peft_model(model, PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=128))
Trainer(model, args, padded, train_dataset=[{"input_ids": tokens(128)}] * 12).train()
