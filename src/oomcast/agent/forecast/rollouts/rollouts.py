"""Holds `Rollouts`, which follows one trainer through its rollouts."""

from __future__ import annotations

from collections.abc import Mapping

import torch

from oomcast.agent.forecast.rollouts import rewards
from oomcast.agent.forecast.rollouts.prompts import PromptBatches
from oomcast.agent.hooks.rollout_trainers import RolloutTrainer
from oomcast.agent.observe.batches import BatchInfo
from oomcast.agent.observe.steps import tracker
from oomcast.agent.virtual_gpu import invented_text
from oomcast.agent.virtual_gpu.machine import machine
from oomcast.agent.virtual_gpu.tensor import storage_info
from oomcast.agent.virtual_gpu.thread_state import modes_disabled
from oomcast.common.capture.memory import ROLLOUT


class Rollouts:
    """Names the phases of a trainer's rollouts, and makes each rollout its worst case."""

    def __init__(self, trainer: RolloutTrainer) -> None:
        self.trainer, self.prompts = trainer, PromptBatches(trainer)
        self.kept: BatchInfo | None = None  # the batch of the last rollout that was executed
        self._scoring = {id(part) for model in trainer.reward_models for part in model.modules()}
        self._has_several_prompts = False
        invented_text.tokenizers[:] = [trainer.tokenizer]
        rewards.stand_in_for(trainer.reward_functions)
        trainer.stop_printing_completions()
        machine.note("assumption", "rollouts", length=trainer.completion_length)
        if option := trainer.source_of_turns:
            machine.note("guess", "several_turns", option=option)

    def begins(self, batch: BatchInfo) -> None:
        """Note that a rollout of this batch is about to be executed."""
        self._has_several_prompts = batch.signature.shapes().get(ROLLOUT, [1])[0] > 1
        tracker().enter("generation")

    def model_called(self, model: torch.nn.Module, inputs: Mapping[str, object]) -> None:
        """Note a model's call outside generation, from outside any other module."""
        if torch.is_grad_enabled():
            tracker().enter("forward")
        else:
            tracker().enter("reward" if id(model) in self._scoring else "reference")
        # Real completions end at different places, so attention is nearly always given a mask.
        mask = inputs.get("attention_mask")
        if isinstance(mask, torch.Tensor) and (len(mask) > 1 or self.trainer.pads_whole_rollout):
            _hide_one_token(mask, -1)

    def generation_begins(self, inputs: Mapping[str, object]) -> None:
        """Note a call of `generate`. Real prompts differ in length, and are padded on the left."""
        tracker().enter("generation")
        mask = inputs.get("attention_mask")
        if isinstance(mask, torch.Tensor) and self._has_several_prompts:
            _hide_one_token(mask, 0)

    def generated(self, result: object, prompts: object) -> None:
        """Fill what `generate` has returned with its prompts, if it had any, and invented text."""
        ids = getattr(result, "sequences", result)
        if not isinstance(ids, torch.Tensor):
            return
        with modes_disabled():
            tokens = ids.shape[1]
            if isinstance(prompts, torch.Tensor) and prompts.shape[1] < tokens:
                tokens -= prompts.shape[1]
                ids.data[:, :-tokens] = prompts.repeat_interleave(len(ids) // len(prompts), 0)
            ids.data[:, -tokens:] = torch.tensor(
                invented_text.completion(self.trainer.tokenizer, tokens)
            )
        if info := storage_info.info_of(ids):
            info.fake, info.trust = False, storage_info.KNOWN


def _hide_one_token(mask: torch.Tensor, column: int) -> None:
    if mask.dim() == 2 and mask.shape[1] > 1 and not storage_info.is_fake(mask):
        with modes_disabled():
            if mask.all():
                mask.data[0, column] = 0
