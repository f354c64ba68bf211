"""Runs a `compute_loss` that the user wrote even in a trainer's skipped micro-batches.

That is where a job most often changes, as when a term is added after a warm-up. The model's calls
and the backward pass are still skipped, as they are in a loop written by hand.
"""

from __future__ import annotations

import time
from collections.abc import Callable

import torch

from oomcast.agent import patching
from oomcast.agent.forecast.record.spans import Span, SpanRecorder
from oomcast.agent.forecast.verify.counters import Counters
from oomcast.agent.forecast.verify.verifier import Verifier
from oomcast.agent.hooks.adapter import TrainerAdapter
from oomcast.common import debug

TIME_SHARE = 0.2  # of the time budget. After that, only the checks find a change in the loss.


class OwnLoss:
    """Decides whether the user's loss runs in skipped micro-batches, and runs it there."""

    def __init__(self, recorder: SpanRecorder, verifier: Verifier) -> None:
        self.runs = False
        self.counters = Counters()  # those that a whole training step advances
        self._recorder, self._verifier = recorder, verifier
        self._seconds, self._failed, self._running = 0.0, False, False

    def install(self) -> None:
        # Each training step calls this, and it visits every module.
        @patching.wrap(torch.nn.Module, "train")
        def _(
            original: Callable[..., object], module: torch.nn.Module, mode: bool = True
        ) -> object:
            return module if self._running and module.training == mode else original(module, mode)

    def review(self, trainer: TrainerAdapter) -> None:
        """Decide for the micro-batch that is about to begin."""
        recorder, counter = self._recorder, self.counters.found
        # The backward pass of a distributed job keeps state, and the guard may repeat a loss.
        plain = recorder.world == 1 and not (trainer.uses_deepspeed or recorder.request.guard)
        plain &= recorder.rollouts is None  # Its training step would generate, too.
        affordable = self._seconds < TIME_SHARE * recorder.request.time_budget or bool(counter)
        self.runs = plain and affordable and not self._failed and trainer.has_own_loss
        if counter and not self.runs:
            self._verifier.counters.found = counter

    def run_skipped(self, span: Span, step: Callable[[], torch.Tensor]) -> torch.Tensor | None:
        """Run a skipped training step with made-up outputs. Returns its loss, if it could run."""
        if span.outline is None:
            return None
        began, self._running = time.monotonic(), True
        try:
            return step()
        except Exception as error:
            # It may need a side effect of the model's call. If the fault is its own, the check
            # meets it too.
            debug.caught("running the job's own loss on made-up outputs", error)
            self._failed, span.outline = True, None
            self._verifier.checks.call_for(urgent=True)
            return None
        finally:
            self._seconds, self._running = self._seconds + time.monotonic() - began, False
