"""Why does it fail as soon as I use four GPUs? Prefix tuning of a frozen 6B model in fp16.

It is started with plain `python`, so Trainer wraps the model in `nn.DataParallel`.
"""

import torch
from common import arguments, folder_of, padded, tokens
from transformers import AutoModelForCausalLM, DynamicCache, GPTNeoXConfig, Trainer

# ChatGLM-6B's own code is remote. This has its dimensions, and its 11.5 GiB of weights.
CONFIG = GPTNeoXConfig(
    vocab_size=130528, hidden_size=4096, intermediate_size=16384, num_hidden_layers=28,
    num_attention_heads=32, tie_word_embeddings=True,
)  # fmt: skip
PREFIX, LAYERS, HEADS, HEAD_SIZE = 128, 28, 32, 128


class PrefixTuned(torch.nn.Module):
    """Trained keys and values come before each layer's own."""

    def __init__(self, model):
        super().__init__()
        self.model = model.requires_grad_(False)
        self.prefix = torch.nn.Parameter(torch.zeros(LAYERS, 2, 1, HEADS, PREFIX, HEAD_SIZE))

    def forward(self, input_ids, attention_mask, labels):
        cache = DynamicCache()
        for layer, pair in enumerate(self.prefix.half().expand(-1, -1, len(input_ids), -1, -1, -1)):
            cache.update(*pair, layer)
        mask = torch.nn.functional.pad(attention_mask, (PREFIX, 0), value=1)
        outputs = self.model(input_ids, attention_mask=mask, past_key_values=cache, labels=labels)
        return {"loss": outputs.loss, "logits": outputs.logits}


args = arguments(per_device_train_batch_size=1, num_train_epochs=1)
model = AutoModelForCausalLM.from_pretrained(folder_of(CONFIG), dtype=torch.float16)
Trainer(PrefixTuned(model), args, padded, train_dataset=[{"input_ids": tokens(128)}] * 12).train()
