"""Stands in for `vllm serve`: it starts the engine, and ends without listening on any port."""

from __future__ import annotations

import argparse
import re
import sys

from oomcast.agent.virtual_gpu.vllm.api import LLMEngine

_NUMBERS = """max-model-len max-num-seqs max-num-batched-tokens max-lora-rank max-loras
    kv-cache-memory-bytes"""
_WORDS = "model tokenizer revision dtype kv-cache-dtype logprobs-mode"
_SWITCHES = "enforce-eager enable-sleep-mode enable-lora trust-remote-code"
_SCALES = {"": 1, "k": 10**3, "K": 2**10, "m": 10**6, "M": 2**20, "g": 10**9, "G": 2**30}


def main() -> None:
    words = [word.replace("_", "-") if _is_flag(word) else word for word in sys.argv[1:]]
    arguments = vars(_parser().parse_known_args(words)[0])
    if words[:1] == ["serve"] and words[1:] and not words[1].startswith("-"):
        arguments["model"] = words[1]
    LLMEngine(arguments, is_server=True)


def _is_flag(word: str) -> bool:
    return word.startswith("--") and "=" not in word


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="vllm serve", allow_abbrev=False)
    parser.add_argument("--gpu-memory-utilization", "--gpu_memory_utilization", type=float)
    parser.add_argument("--tensor-parallel-size", "--tensor_parallel_size", "-tp", type=int)
    parser.add_argument("--quantization", "-q")
    for name in _NUMBERS.split():
        parser.add_argument(f"--{name}", f"--{name.replace('-', '_')}", type=_number)
    for name in _WORDS.split():
        parser.add_argument(f"--{name}")
    for name in _SWITCHES.split():
        parser.add_argument(f"--{name}", action="store_true")
    return parser


def _number(word: str) -> int:
    """Read a number as vLLM does, in which 32k is 32,000 and 32K is 32,768."""
    match = re.fullmatch(r"([\d.]+)([kKmMgG]?)", word)
    if match is None:
        raise ValueError(word)
    return round(float(match[1]) * _SCALES[match[2]])
