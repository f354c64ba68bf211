"""Small jobs that generate their batches with TRL.

As a script: python rollout_jobs.py FOLDER OPTIONS, where the options of `online_rl` are JSON.
"""

import importlib
import json
import os
import random
import re
import socket
import sys
import time
from pathlib import Path

import torch
import transformers

sys.path.insert(0, str(Path(__file__).parents[1]))

from small_tokenizer import WORDS, small_tokenizer

SIZES = {
    "vocab_size": 3000,
    "hidden_size": 256,
    "intermediate_size": 1024,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 4096,
}


def write_model(folder, sizes=()):
    tokenizer = small_tokenizer()
    ids = {"eos_token_id": tokenizer.eos_token_id, "pad_token_id": tokenizer.pad_token_id}
    config = transformers.LlamaConfig(**SIZES | dict(sizes), **ids, dtype="bfloat16")
    config.architectures = ["LlamaForCausalLM"]
    config.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return tokenizer


def prompts(lengths):
    import datasets

    draw = random.Random(0)
    texts = [" " + " ".join(draw.choices(WORDS, k=length)) for length in lengths]
    return datasets.Dataset.from_dict({"prompt": texts})


class Rewards:
    """Reward functions as people write them. `calls` counts the times that any of them began."""

    def __init__(self):
        self.calls, self.judge, self.port = 0, None, None

    def plain(self, completions, **_):
        self.calls += 1
        return [float(len(set(completion))) for completion in completions]

    def strict(self, completions, **_):
        self.calls += 1
        return [float(re.search("<answer>(.*)</answer>", each)[1]) for each in completions]

    def slow(self, completions, **_):
        self.calls += 1
        for _ in range(600):
            try:
                time.sleep(1)
            except Exception:
                continue

    def remote(self, completions, **_):
        self.calls += 1
        socket.create_connection(("127.0.0.1", self.port)).close()
        return [1.0] * len(completions)

    def judged(self, completions, **_):
        self.calls += 1
        self.judge = self.judge or torch.nn.Linear(8192, 8192, device="cuda")
        return [1.0] * len(completions)

    def misnamed(self, answers, **_):
        return [1.0] * len(answers)


def one_turn(prompts, trainer):
    ids = trainer.processing_class(prompts)["input_ids"]
    return {"prompt_ids": ids, "completion_ids": ids, "logprobs": None}


def online_rl(folder, lengths, algorithm="GRPO", reward="plain", sizes=(), real=False, **options):
    import trl
    from peft import LoraConfig

    os.environ["TRL_EXPERIMENTAL_SILENCE"] = "1"
    if algorithm == "OnlineDPO":
        import trl.experimental.online_dpo as trl
    else:
        options = {"num_generations": 2, "max_completion_length": 48} | options
    if real:  # The CPU cannot compute a Triton kernel, and TRL has the same loss without one.
        importlib.import_module("trl.kernels.chunked_logprob")._TRITON_AVAILABLE = False
    name = f"{folder}/model"
    tokenizer, rewards = write_model(name, sizes), Rewards()
    rewards.port, _ = options.pop("port", None), options.pop("ending", None)
    dtype = torch.float32 if real else torch.bfloat16
    config = transformers.AutoConfig.from_pretrained(name, num_labels=1)
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)
    if options.pop("every_token", False):
        sys.modules["oomcast.agent.forecast.record.decoding"].MIN_SKIPPED = 10**6
    scorer, scoring = getattr(rewards, reward, None), {}
    if reward == "model":
        kind = transformers.AutoModelForSequenceClassification
        scorer = kind.from_config(config, dtype=dtype)
        scoring = {"reward_processing_classes": [tokenizer]}
    if options.pop("own_rollout", False):
        scoring["rollout_func"] = one_turn
    lora = {"peft_config": LoraConfig()} if options.pop("lora", True) else {}
    evaluated = options.pop("evaluated", None)
    defaults = {"per_device_train_batch_size": 4, "num_train_epochs": 1, "save_strategy": "no"}
    quiet = {"report_to": "none", "disable_tqdm": True, "bf16": not real}
    trainer = getattr(trl, f"{algorithm}Trainer")(
        model,
        reward_funcs=[scorer],
        args=getattr(trl, f"{algorithm}Config")(f"{folder}/out", **defaults | quiet | options),
        train_dataset=prompts(lengths),
        eval_dataset=evaluated and prompts(evaluated),
        processing_class=tokenizer,
        **scoring,
        **lora,
    )
    shapes, embedding = [], model.get_input_embeddings()
    embedding.register_forward_pre_hook(lambda _, inputs: shapes.append(list(inputs[0].shape)))
    trainer.train()
    seen = {"reward_calls": rewards.calls, "longest": max(shapes, key=lambda shape: shape[-1])}
    Path(folder, "seen.json").write_text(json.dumps(seen))
    if real:
        torch.save({name: w.cpu() for name, w in model.state_dict().items()}, f"{folder}/end.pt")


if __name__ == "__main__":
    online_rl(sys.argv[1], **json.loads(sys.argv[2]))
