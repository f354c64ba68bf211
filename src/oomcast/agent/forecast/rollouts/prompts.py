"""Describes a batch of prompts by the shape that its rollout will have."""

from __future__ import annotations

import copy
import re

from oomcast.agent.forecast.model.signature import Field, Signature
from oomcast.agent.forecast.model.template_store import ALIGNMENT
from oomcast.agent.hooks.rollout_trainers import (
    PromptSize,
    RolloutTrainer,
    Row,
    batch_like,
    prompt_rows,
)
from oomcast.agent.observe import batches
from oomcast.agent.observe.batches import BatchInfo
from oomcast.agent.observe.steps import tracker
from oomcast.agent.virtual_gpu.dispatch import modes
from oomcast.agent.virtual_gpu.machine import machine
from oomcast.agent.virtual_gpu.vllm import engine
from oomcast.common import debug
from oomcast.common.capture.memory import ROLLOUT

MAX_CACHED = 1024  # prompts. A loader repeats each, but only within a few batches.
_ADDRESS = re.compile(r" at 0x[0-9A-Fa-f]+")  # in an image's `repr`, which also gives its size


class PromptBatches:
    """Turns each batch of prompts into its worst case: the longest of them, in every row."""

    def __init__(self, trainer: RolloutTrainer) -> None:
        self._trainer = trainer
        self._sizes: dict[str, PromptSize] = {}
        self.are_measured = True  # If not, batches are left as they are, and cannot be skipped.

    def prepare(self, batch: object, indices: object = None) -> tuple[object, BatchInfo]:
        """Return the batch that the trainer is to get, and its description."""
        rows = prompt_rows(batch)
        sizes = self._measure(rows)
        if not sizes:
            return batch, batches.describe(batch, indices)
        longest = max(sizes)
        signature = self._signature(len(rows), longest)
        info = BatchInfo(signature, batches.indices_of(indices), [s.tokens for s in sizes], ())
        return batch_like(batch, [rows[sizes.index(longest)]] * len(rows)), info

    def _measure(self, rows: list[Row]) -> list[PromptSize]:
        try:
            return [self._size_of(row) for row in rows if self.are_measured]
        except Exception as error:  # If the row is at fault, the trainer will raise it too.
            debug.caught("measuring a prompt", error)
            machine.note("assumption", "unmeasured_prompts", error=type(error).__name__)
            self.are_measured = False
            return []

    def _size_of(self, row: Row) -> PromptSize:
        key = _ADDRESS.sub("", repr(row))
        if key not in self._sizes:
            if len(self._sizes) >= MAX_CACHED:
                self._sizes.clear()
            with modes.host_only():
                self._sizes[key] = self._trainer.measure(copy.deepcopy(row))
        return self._sizes[key]

    def _signature(self, rows: int, prompt: PromptSize) -> Signature:
        trainer = self._trainer
        sequences = rows if trainer.repeats_prompts else rows * trainer.generations
        prompts = max(sequences // trainer.generations, 1)
        parts = 1 if tracker().phase == "evaluation" else trainer.parts
        completion = engine.room_for_completion(prompt.tokens, trainer.completion_length)
        size, length = max(sequences // parts, 1), prompt.tokens + completion
        fields = (
            Field("input_ids", "torch.int64", (size, length)),
            Field(
                ROLLOUT, "torch.int64", (prompts, sequences // prompts, prompt.tokens, completion)
            ),
        )
        # Attention copies its mask at some lengths: and generation begins at the prompt's.
        flags = (prompt.tokens % ALIGNMENT > 0,) if trainer.completion_length % ALIGNMENT else ()
        layout = (prompt.pixel_values,) if prompt.pixel_values else ()
        return Signature(fields, size, length, flags, layout)


def with_own_rows(batch: object) -> object:
    """Return a batch of prompts whose rows share nothing, since a trainer may change each."""
    rows = prompt_rows(batch)
    return batch_like(batch, [copy.deepcopy(row) for row in rows]) if rows else batch
