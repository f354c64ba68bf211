"""A folder as a person would have it: model configs, data, job files and an old run's output.

python tests/frameworks/workspace.py FOLDER
"""

import json
import random
import shutil
import sys
from pathlib import Path

from PIL import Image

sys.path.insert(0, str(Path(__file__).parents[1]))

from small_tokenizer import TEMPLATE, WORDS, small_core

from oomcast.common.catalog.models import find_model

MODELS = ("Qwen3-8B", "Llama-3.1-8B", "Qwen2.5-7B")
TOKENIZER = {
    "tokenizer_class": "PreTrainedTokenizerFast",
    "model_input_names": ["input_ids", "attention_mask"],
    "bos_token": "<|im_start|>",
    "eos_token": "<|im_end|>",
    "pad_token": "<|endoftext|>",
    "chat_template": TEMPLATE,
}
SHAREGPT = {"formatting": "sharegpt", "tags": {
    "role_tag": "role", "content_tag": "content", "user_tag": "user", "assistant_tag": "assistant",
}}  # fmt: skip
DATASET_INFO = {
    "alpaca": {"file_name": "alpaca.jsonl"},
    "pairs": {
        "file_name": "pairs/train.jsonl",
        "ranking": True,
        "columns": {"prompt": "prompt", "query": None, "chosen": "chosen", "rejected": "rejected"},
    },
    "pictures": {
        "file_name": "pictures.jsonl",
        "columns": {"messages": "messages", "images": "images"},
        **SHAREGPT,
    },
}
PROCESSOR = {
    "processor_class": "Qwen2_5_VLProcessor", "image_processor_type": "Qwen2VLImageProcessor",
    "min_pixels": 3136, "max_pixels": 12845056, "patch_size": 14, "merge_size": 2,
    "temporal_patch_size": 2,
}  # fmt: skip


def write(path, *rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))


def vision_config(token):
    """The dimensions of Qwen2.5-VL-7B."""
    return find_model("Qwen2.5-7B").config() | {
        "model_type": "qwen2_5_vl",
        "architectures": ["Qwen2_5_VLForConditionalGeneration"],
        "rope_scaling": {"type": "mrope", "mrope_section": [16, 24, 24]},
        "vision_config": {"hidden_size": 1280, "intermediate_size": 3420, "out_hidden_size": 3584},
        "vision_start_token_id": token("<|vision_start|>"),
        "vision_end_token_id": token("<|vision_end|>"),
        "image_token_id": token("<|image_pad|>"),
        "video_token_id": token("<|video_pad|>"),
    }


def write_models(folder):
    core = small_core()
    saved = json.loads(core.to_str())
    saved["model"]["merges"] = list(
        map(" ".join, saved["model"]["merges"])
    )  # as old stacks read it
    configs = {name: find_model(name).config() for name in MODELS}
    configs["Qwen2.5-VL-7B-Instruct"] = vision_config(core.token_to_id)
    for name, config in configs.items():
        write(folder / name / "config.json", config)
        write(folder / name / "tokenizer_config.json", TOKENIZER)
        write(folder / name / "tokenizer.json", saved)
    write(folder / "Qwen2.5-VL-7B-Instruct" / "preprocessor_config.json", PROCESSOR)


def write_data(folder, rows=1000):
    """A median answer has 150 tokens, and none has over 1,900."""
    rng = random.Random(0)

    def words(typical):
        return " ".join(
            rng.choices(WORDS, k=min(1900, int(typical * rng.lognormvariate(0, 0.8)) + 1))
        )

    def chat(question, answer):
        return [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]

    texts = [(words(10), words(150)) for _ in range(rows)]
    write(folder / "dataset_info.json", DATASET_INFO)
    write(
        folder / "alpaca.jsonl", *({"instruction": q, "input": "", "output": a} for q, a in texts)
    )
    write(folder / "chats/train.jsonl", *({"messages": chat(q, a)} for q, a in texts))
    pairs = [{"prompt": q, "chosen": f" {a}", "rejected": f" {words(150)}"} for q, a in texts[:300]]
    write(folder / "pairs/train.jsonl", *pairs)
    problems = ({"prompt": chat(words(60), "")[:1], "solution": "1"} for _ in range(rows))
    write(folder / "problems/train.jsonl", *problems)
    write(folder / "questions.jsonl", *({"query": words(60), "solution": "1"} for _ in range(rows)))
    pictures = []
    for index, size in enumerate(
        [(300, 168), (640, 480), (1000, 750), (480, 900), (64, 64), (512, 512)]
    ):
        Image.linear_gradient("L").resize(size).convert("RGB").save(folder / f"{index}.jpg")
        turns = chat(f"<image>{words(10)}", words(30))
        pictures.append({"messages": turns, "images": [f"{index}.jpg"]})
    write(folder / "pictures.jsonl", *pictures)


def write_old_run(folder):
    """What the real job would rotate away or overwrite."""
    for place in (folder, folder / "checkpoint-10", folder / "checkpoint-20"):
        write(place / "trainer_state.json", {"global_step": 20})
        for name in ("adapter_model.safetensors", "adapter_config.json", "README.md", "args.json"):
            write(place / name, f"the old {name}")


def create(folder):
    shutil.copytree(Path(__file__).parent / "jobs", folder, dirs_exist_ok=True)
    write_models(folder)
    write_data(folder / "data")
    write_old_run(folder / "out")
    return folder


if __name__ == "__main__":
    create(Path(sys.argv[1]))
