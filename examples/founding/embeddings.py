"""Is there a leak? Sentence embeddings from OPT-6.7B: QLoRA, a contrastive loss, DDP.

Sentences were cut to 32 tokens, decoded, put in a template and tokenized again. A few came out
longer, and nothing cuts them a second time.
"""

import os
import random

import torch
from common import arguments, folder_of, padded, tokens
from peft import LoraConfig, get_peft_model, prepare_model_for_kbit_training
from torch import distributed
from transformers import AutoModelForCausalLM, BitsAndBytesConfig, OPTConfig, Trainer

CONFIG = OPTConfig(
    hidden_size=4096, ffn_dim=16384, num_hidden_layers=32, num_attention_heads=32, use_cache=False
)


def gathered(vectors):
    parts = [torch.zeros_like(vectors) for _ in range(distributed.get_world_size())]
    distributed.all_gather(parts, vectors.contiguous())
    parts[distributed.get_rank()] = vectors  # the others carry no gradient
    return torch.cat(parts)


class ContrastiveTrainer(Trainer):
    """A third of a batch are anchors, a third their positives, and a third hard negatives."""

    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        del inputs["labels"]
        vectors = model(**inputs, output_hidden_states=True).hidden_states[-1][:, -1].float()
        anchors, *others = map(gathered, vectors.chunk(3))
        scores = [torch.cosine_similarity(anchors[:, None], other[None], -1) for other in others]
        targets = torch.arange(len(anchors), device=anchors.device)
        return torch.nn.functional.cross_entropy(torch.cat(scores, 1) / 0.05, targets)


args = arguments(
    per_device_train_batch_size=192,
    num_train_epochs=1,
    fp16=True,
    ddp_find_unused_parameters=False,
)
model = AutoModelForCausalLM.from_pretrained(
    folder_of(CONFIG),
    dtype=torch.float16,
    quantization_config=BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_compute_dtype="float16"),
    device_map={"": int(os.environ["LOCAL_RANK"])},
)
model = prepare_model_for_kbit_training(
    model, gradient_checkpointing_kwargs={"use_reentrant": False}
)
model = get_peft_model(model, LoraConfig(r=64, target_modules="all-linear"))
chance = random.Random(0)
rows = [{"input_ids": tokens(chance.randint(16, 40))} for _ in range(20 * 768)]
rows[5000] = {"input_ids": tokens(90)}
ContrastiveTrainer(model, args, lambda rows: padded(rows, 8), train_dataset=rows).train()
