"""Stands in for a trainer's connection to a vLLM server, which is on other GPUs.

Nothing is sent anywhere. The trainer's GPU holds only a communicator, and the weights in transit.
"""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch

from oomcast.agent.virtual_gpu import invented_text
from oomcast.agent.virtual_gpu.machine import machine
from oomcast.agent.virtual_gpu.vllm import api, engine, package

# vllm/distributed/weight_transfer/packed_tensor.py sends weights through these buffers in turn.
BUFFERS, BUFFER_BYTES = 2, 2**30
RETURNS_LOGPROBS = (0, 23)  # the first release of TRL whose client returns more than the ids
_WITHOUT_MEMORY = ("update_", "reset_", "close_", "check_server", "process_weights", "get_engine_")


class _Client:
    def __init__(self, *args: object, **kwargs: object) -> None:
        machine.note("assumption", "vllm_server")

    def init_communicator(self, device: object = None) -> None:
        gpu = device if isinstance(device, int) else engine.current_gpu(device)
        self._communicator = engine.take(gpu, "vllm.nccl", engine.communicator_bytes())

    def __getattr__(self, name: str) -> object:
        if name.startswith("_"):
            raise AttributeError(name)
        if not name.startswith(_WITHOUT_MEMORY):
            package.refuse(f"VLLMClient.{name}")
        return lambda *args, **kwargs: None


class TrlClient(_Client):
    weight_update = contextlib.nullcontext

    def get_server_info(self) -> dict[str, object]:
        """Answer as a server that was started the way TRL's documentation says."""
        return {
            "model_config": {"logprobs_mode": "processed_logprobs", "return_sampling_mask": False}
        }

    def update_named_params(
        self, metadata: object, named_params: Iterable[tuple[str, torch.Tensor]]
    ) -> None:
        gpu, sent, buffers = engine.current_gpu(), 0, list[object]()
        for _, weight in named_params:
            sent += weight.numel() * weight.element_size()
            while len(buffers) < BUFFERS and sent > len(buffers) * BUFFER_BYTES:
                buffers.append(engine.take(gpu, "vllm.transfer", BUFFER_BYTES, stream=0))

    def generate(
        self, prompts: Sequence[Any], n: int = 1, max_tokens: int = 16, **options: object
    ) -> object:
        tokenizer = invented_text.trainers_tokenizer()
        ids = [tokenizer.encode(each) if isinstance(each, str) else each for each in prompts]
        completion, count = invented_text.completion(tokenizer, max_tokens), n * len(prompts)
        completions = [list(completion) for _ in range(count)]
        if package.numbers_of(sys.modules["trl"].__version__) < RETURNS_LOGPROBS:
            return completions
        # From TRL 0.29, a token may have several log-probabilities.
        logprobs = [[-1.0] if "logprobs" in options else -1.0] * max_tokens
        return {
            "prompt_ids": ids,
            "completion_ids": completions,
            "logprobs": [logprobs] * count,
            "logprob_token_ids": [[[token] for token in completion]] * count,
        }

    def chat(self, messages: Sequence[object], **options: Any) -> object:
        tokenizer = invented_text.trainers_tokenizer()
        return self.generate([api.as_text(tokenizer, chat) for chat in messages], **options)


class SwiftClient(_Client):
    use_async_engine = enable_multi_turn = enable_lora = use_gym_env = False

    def get_model_state_keys(self) -> list[str]:
        return []

    def infer(
        self, infer_requests: Sequence[object], request_config: Mapping[str, Any], **_: object
    ) -> list[object]:
        names = ("swift.infer_engine.protocol", "swift.llm.infer.protocol")
        protocol = next(filter(None, map(sys.modules.get, names)))
        tokenizer = invented_text.trainers_tokenizer()
        ids = invented_text.completion(tokenizer, request_config["max_tokens"])
        message = protocol.ChatMessage("assistant", tokenizer.decode(ids, skip_special_tokens=True))
        logprobs = {"content": [{"token": invented_text.WORD, "logprob": -1.0}] * len(ids)}

        def answer() -> object:
            choice = protocol.ChatCompletionResponseChoice(0, message, "stop", logprobs, list(ids))
            usage = protocol.UsageInfo(0, len(ids), len(ids))
            return protocol.RolloutOutput(
                response=protocol.ChatCompletionResponse("", [choice], usage)
            )

        return [answer() for _ in infer_requests]
