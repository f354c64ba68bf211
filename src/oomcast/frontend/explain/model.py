"""Finds the dimensions of the model that a log names, from which tensors' sizes follow."""

from __future__ import annotations

import json
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from oomcast.common.catalog.models import MODELS, find_model, nearest_models
from oomcast.common.errors import InputError
from oomcast.common.messages.text import text
from oomcast.frontend.explain.parse.frames import Frame
from oomcast.frontend.explain.parse.job import Job
from oomcast.frontend.explain.parse.lines import Line

# Models that are met in logs but that `plan --model` cannot build, from their public config.json:
# part of the name without punctuation, title, billions, vocabulary, hidden, intermediate, heads.
_OTHERS = (
    ("minicpmv26 minicpmvv26", "MiniCPM-V-2.6", 8.1, 151666, 3584, 18944, 28),
    ("qwen2vl7b qwen25vl7b", "Qwen2-VL-7B", 8.3, 152064, 3584, 18944, 28),
    ("qwen2vl2b", "Qwen2-VL-2B", 2.2, 151936, 1536, 8960, 12),
    ("qwen25vl3b", "Qwen2.5-VL-3B", 3.8, 151936, 2048, 11008, 16),
    ("qwen7b qwen157b qwenvl", "Qwen-7B", 7.7, 151936, 4096, 11008, 32),
    ("qwen14b qwen1514b", "Qwen-14B", 14.2, 152064, 5120, 13696, 40),
    ("chatglm26b chatglm36b", "ChatGLM2/3-6B", 6.2, 65024, 4096, 13696, 32),
    ("chatglm6b", "ChatGLM-6B", 6.2, 130528, 4096, 16384, 32),
    ("glm4", "GLM-4-9B", 9.4, 151552, 4096, 13696, 32),
    ("baichuan27b", "Baichuan2-7B", 7.5, 125696, 4096, 11008, 32),
    ("baichuan213b", "Baichuan2-13B", 13.9, 125696, 5120, 13696, 40),
    ("llama7b llava157b llavav157b", "LLaMA-7B", 6.7, 32000, 4096, 11008, 32),
    ("llama13b llava1513b llavav1513b", "LLaMA-13B", 13.0, 32000, 5120, 13824, 40),
    ("llama270b", "Llama-2-70B", 69.0, 32000, 8192, 28672, 64),
)
_NAMED = re.compile(
    r"(?<![a-z0-9])(?:(?:chat)?glm|qwen|(?:code)?llama|vicuna|mi[sx]tral|gemma|phi|opt|baichuan|minicpm|llava)"
    r"[-_ ]?[\dv][a-z0-9._-]{0,30}"
)
_BILLIONS = re.compile(r"(?<![a-z\d.])(\d{1,3}(?:\.\d)?)b(?![a-z])")
MAX_CONFIG_BYTES = 2**24


@dataclass
class Dimensions:
    """A model's size and shape. What is unknown is 0."""

    name: str = ""
    parameters: int = 0
    vocabulary: int = 0
    hidden: int = 0
    intermediate: int = 0
    heads: int = 0
    certain: bool = True  # False when the name was only mentioned somewhere


def given_model(name: str) -> Dimensions:
    """Read the value of `--model`, which is a name, a folder or a config.json."""
    path = Path(name)
    try:
        config = path / "config.json" if path.is_dir() else path
        if config.is_file():
            with config.open("rb") as file:
                values = json.loads(file.read(MAX_CONFIG_BYTES))
            values = {**values, **(values.get("text_config") or values.get("llm_config") or {})}
            keys = ("hidden_size", "intermediate_size", "num_attention_heads")
            hidden, intermediate, heads = (_count(values, key, 0) for key in keys)
            title, vocabulary = config.resolve().parent.name, _count(values, "vocab_size")
            return Dimensions(
                title, _by_name(title).parameters, vocabulary, hidden, intermediate, heads
            )
    except (OSError, ValueError, TypeError, RecursionError) as error:
        raise InputError(text("explain.bad_config", name=name, reason=str(error))) from error
    found = _by_name(name)
    if not found.vocabulary:
        nearest = nearest_models(name) or [MODELS[3].name]
        raise InputError(text("explain.unknown_model", name=name, nearest=nearest))
    return found


def _count(config: dict[str, object], key: str, default: int | None = None) -> int:
    value = config.get(key) or default
    if not re.fullmatch(r"\d{1,9}(?:\.0)?", str(value)):
        raise ValueError(f"{key} = {str(value)[:40]}")
    return int(float(str(value)))


def model_of(job: Job, lines: Sequence[Line], frames: Sequence[Frame]) -> Dimensions:
    """Find the model in a log: by its settings, by a name in its text, or by its traceback."""
    named = [_by_name(setting.value) for setting in job.all("model")]
    found = max(named, key=lambda d: (d.vocabulary > 0, d.parameters > 0), default=Dimensions())
    if not (found.vocabulary or found.parameters):
        found = _mentioned(lines) or _by_family(frames)
    for name in ("parameters", "vocabulary", "hidden", "intermediate", "heads"):
        if not getattr(found, name) or not found.certain:  # a config that the log prints
            setattr(found, name, job.number(name) or getattr(found, name))
    return found


def _by_name(name: str) -> Dimensions:
    billions = _BILLIONS.findall(name.lower().replace("_", "-"))
    parameters = int(float(billions[-1]) * 1e9) if billions else 0
    key = re.sub(r"[^a-z0-9]", "", name.lower())
    for keys, title, size, vocabulary, hidden, intermediate, heads in _OTHERS:
        same_size = not parameters or abs(parameters / 1e9 - size) < size / 3
        if same_size and any(part in key for part in keys.split()) and "distill" not in key:
            return Dimensions(title, int(size * 1e9), vocabulary, hidden, intermediate, heads)
    model = find_model(name) or find_model(re.sub(r"(?i)(?<=[a-z]{3})(?=\d)", "-", name))
    if model is None:
        return Dimensions(name.rstrip("/").rpartition("/")[2], parameters)
    title = name.rstrip("/").rpartition("/")[2] if billions else model.short_name
    return Dimensions(
        title, parameters, model.vocabulary, model.hidden, model.intermediate, model.heads
    )


def _mentioned(lines: Sequence[Line]) -> Dimensions | None:
    """Return the known model that the text names most often."""
    names = Counter(name for line in lines[:2000] for name in _NAMED.findall(line.text.lower()))
    found = [(_by_name(name), count) for name, count in names.most_common(6)]
    votes: Counter[str] = Counter()
    for dimensions, count in found:
        votes[dimensions.name] += count if dimensions.vocabulary else 0
    best = max((d for d, _ in found if d.vocabulary), key=lambda d: votes[d.name], default=None)
    if best:
        best.certain = False
    return best


def _by_family(frames: Sequence[Frame]) -> Dimensions:
    """Guess the vocabulary from a `modeling_*.py` frame: most families have about one size."""
    for frame in frames:
        family = frame.path.rpartition("/modeling_")[2].removesuffix(".py").removesuffix("_vl")
        sizes = [model.vocabulary for model in MODELS if model.model_type == family]
        if sizes and max(sizes) < 1.01 * min(sizes):
            return Dimensions(family, vocabulary=sizes[0], certain=False)
    return Dimensions()
