"""What is known of the trainers that generate their own batches, as GRPO's does.

Such a trainer's loader gives it prompts. In a rollout it generates completions for them, scores
those, and keeps the result for the next few micro-batches. This file holds all that we assume of
TRL's trainers, and of ms-swift's and Unsloth's, which are made from them.
"""

from __future__ import annotations

import contextlib
import sys
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from oomcast.agent.patching import setting
from oomcast.common.capture.job import Setup

Row = Mapping[str, Any]
Step = Callable[[object], torch.Tensor]  # from a batch to its loss, with its backward pass
# A trainer's class, or a base of it, is named after one of these: GRPOTrainer, UnslothGRPOTrainer.
ALGORITHMS = ("GRPO", "RLOO", "OnlineDPO", "PPO")
# PPO's trainer has a loop of its own, which is followed like one written by hand.
PPO_MODULES = ("trl.trainer.ppo_trainer", "trl.experimental.ppo.ppo_trainer")
_PROMPT_KEYS = ("prompt", "messages")
_COMPLETION_KEYS = ("max_completion_length", "max_new_tokens", "response_length")


class PromptSize(NamedTuple):
    """The size of one prompt as the model gets it."""

    tokens: int  # with those that stand for its images
    pixel_values: int = 0


class RolloutTrainer:
    """Answers for the rollouts of one trainer. `of` makes one."""

    def __init__(self, native: object, algorithm: str) -> None:
        self._trainer, self.algorithm = weakref.ref(native), algorithm

    @classmethod
    def of(cls, native: object) -> RolloutTrainer | None:
        """Take a library's own trainer. Return None if that does not generate its batches."""
        classes = tuple(kind.__name__ for kind in type(native).__mro__)
        for algorithm in ALGORITHMS:
            if any(name.endswith(f"{algorithm}Trainer") for name in classes):
                found = cls(native, algorithm)
                return found if found.completion_length else None
        return None

    @property
    def _native(self) -> Any:
        return self._trainer()

    def _option(self, name: str) -> Any:
        return getattr(getattr(self._native, "args", None), name, None)

    @property
    def completion_length(self) -> int:
        """The most tokens that a completion may have."""
        return int(next(filter(None, map(self._option, _COMPLETION_KEYS)), 0))

    @property
    def generations(self) -> int:
        """The completions of each prompt."""
        return 2 if self.algorithm == "OnlineDPO" else int(self._option("num_generations") or 1)

    @property
    def repeats_prompts(self) -> bool:
        """Whether the loader gives a row for each completion, and not for each prompt."""
        return self._option("num_generations") is not None

    @property
    def parts(self) -> int:
        """The micro-batches into which a rollout is divided."""
        return int(self._option("steps_per_generation") or 1)

    @property
    def pads_whole_rollout(self) -> bool:
        """Whether rows are padded to the longest of their rollout, and not of their micro-batch."""
        return self._template is None

    @property
    def source_of_turns(self) -> str | None:
        """The option by which a completion may get further turns, whose memory is not bounded."""
        own = ["rollout_func"]
        if not self._option("use_vllm"):  # With it, tools only lengthen a completion to its limit.
            own += ["tools", "environment_factories"]
        found = {name: getattr(self._native, name, None) for name in own}
        found |= {name: self._option(name) for name in ("multi_turn_scheduler", "use_gym_env")}
        return next(filter(found.get, found), None)

    def generates_in(self, ahead: int) -> bool:
        """Whether the micro-batch that comes this many after the next one makes a rollout."""
        if self._option("steps_per_generation") is None:
            return True
        if not ahead and getattr(self._native, "_buffered_inputs", None) is None:
            return True
        splits = getattr(self._template, "sequence_parallel_size", 1)
        period = self.parts * int(self._option("num_iterations") or 1) * splits
        return bool((self._native._step + ahead) % period == 0)

    def count_skipped(self) -> None:
        """Advance the trainer's count of micro-batches, as the one that was skipped would have."""
        if hasattr(self._native, "_step"):
            self._native._step += 1

    @property
    def update_can_repeat(self) -> bool:
        """Whether the update is a step of its own, that changes nothing but gradients and logs."""
        is_trls = self.repeats_prompts and self._template is None
        has_parts = self._option("steps_per_generation") is not None
        return is_trls and has_parts and not self._option("use_adaptive_entropy")

    def prepare_update(self, prompts: object, step: Step) -> tuple[object, Step]:
        """Make a rollout if one is due, and return its next micro-batch with a step that takes it.

        That step generates nothing, and may be called again. Only its last call is logged.
        """
        native, count = self._native, self._native._step
        native.model.train()
        batch = native._prepare_inputs(prompts)
        metrics = native._metrics["train"]
        logged = {name: len(values) for name, values in metrics.items()}
        native._step = count + 1

        def update(prepared: object) -> torch.Tensor:
            for name, values in metrics.items():
                del values[logged.get(name, 0) :]
            latest, native._step = native._step, count
            try:
                with setting(native, "_prepare_inputs", lambda inputs: inputs):
                    return step(prepared)
            finally:
                native._step = latest

        return batch, update

    def stop_printing_completions(self) -> None:
        if getattr(self._native, "log_completions", False):
            self._native.log_completions = False

    @property
    def reward_functions(self) -> list[Any]:
        """The trainer's own list, whose items are functions or models."""
        return getattr(self._native, "reward_funcs", None) or []

    @property
    def reward_models(self) -> list[torch.nn.Module]:
        scorers = [*self.reward_functions, getattr(self._native, "reward_model", None)]
        return [scorer for scorer in scorers if isinstance(scorer, torch.nn.Module)]

    @property
    def tokenizer(self) -> Any:
        processor = getattr(self._native, "processing_class", None) or self._native.tokenizer
        return getattr(processor, "tokenizer", processor)

    @property
    def _template(self) -> Any:
        """ms-swift's own encoder of conversations. TRL's trainers have none."""
        template = getattr(self._native, "template", None)
        return template if hasattr(template, "encode") else None

    def measure(self, row: Row) -> PromptSize:
        """Tokenize a row's prompt as the trainer will. The row may be changed."""
        encoded = self._encode(row)
        tokens = torch.as_tensor(encoded["input_ids"]).numel()
        tokens = min(tokens, self._option("max_prompt_length") or tokens)
        multiple = self._option("pad_to_multiple_of") or 1
        pixels = (value.numel() for name, value in encoded.items() if _are_pixels(name, value))
        return PromptSize(tokens + -tokens % multiple, sum(pixels))

    def _encode(self, row: Row) -> Any:
        if template := self._template:
            turns = row["messages"]
            turns = turns[:-1] if turns[-1]["role"] == "assistant" else turns
            with _in_mode(template, "transformers"):
                return template.encode({**row, "messages": turns})
        prompt, encoder = row["prompt"], self.tokenizer
        if isinstance(prompt, str):
            return encoder(prompt)
        images = row.get("images") or ([row["image"]] if row.get("image") else [])
        if images:
            prompt = sys.modules["trl.data_utils"].prepare_multimodal_messages(prompt, images)
            encoder = self._native.processing_class
        options = self._option("chat_template_kwargs") or {}
        return encoder.apply_chat_template(
            prompt, add_generation_prompt=True, tokenize=True, return_dict=True, **options
        )

    def describe(self, setup: Setup) -> None:
        setup.algorithm, setup.generations = self.algorithm, self.generations
        setup.completion_length = self.completion_length
        setup.generation_batch = self._option("generation_batch_size")
        setup.fused_loss |= any(map(self._option, ("use_liger_kernel", "use_liger_loss")))
        setup.update_can_repeat = self.update_can_repeat
        whole_rollout = self._option("scale_rewards") == "batch"
        by_batch = (self._option("top_entropy_quantile") or 1) < 1
        setup.rollout_loss = "" if whole_rollout or by_batch else self._loss_type

    @property
    def _loss_type(self) -> str:
        return "rloo" if self.algorithm == "RLOO" else str(self._option("loss_type") or "")


def prompt_rows(batch: object) -> list[Row]:
    """Return the rows of a loader's batch of prompts, or none if it is another kind of batch."""
    rows: Sequence[Any] = batch if isinstance(batch, list) else []
    if isinstance(batch, Mapping) and isinstance(batch.get("prompt"), list):  # given by column
        rows = [dict(zip(batch, row, strict=True)) for row in zip(*batch.values(), strict=False)]
    usable = all(isinstance(row, Mapping) and any(map(row.get, _PROMPT_KEYS)) for row in rows)
    return list(rows) if usable else []


def batch_like(batch: object, rows: list[Row]) -> object:
    """Return these rows in the form of a loader's batch."""
    return rows if isinstance(batch, list) else {key: [r[key] for r in rows] for key in rows[0]}


def _are_pixels(name: str, value: object) -> bool:
    return name.startswith("pixel_values") and isinstance(value, torch.Tensor)


@contextlib.contextmanager
def _in_mode(template: Any, mode: str) -> Iterator[None]:
    """Have ms-swift's template encode a prompt for generation, at any length."""
    before = template.mode, template.max_length
    template.set_mode(mode)
    template.max_length = None
    try:
        yield
    finally:
        template.mode, template.max_length = before
