"""Runs one optimizer step's passes, and redoes them with stronger techniques if they fail."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any, NoReturn

import torch

from oomcast.agent.guard.context import GuardContext
from oomcast.agent.guard.distributed import Vote
from oomcast.agent.guard.failed_attempt import (
    Blame,
    FailedAttempt,
    blame,
    stop,
    through_lazy_logits,
)
from oomcast.agent.guard.micro_batch import BatchBackup, MicroBatch, StateSnapshot, on_update
from oomcast.agent.guard.passes import PassRunner
from oomcast.agent.guard.planning.choice import CACHED, SPLIT, WHOLE, Strategy, StrategyChooser
from oomcast.agent.guard.planning.planner import Part
from oomcast.agent.guard.splitting.rows import BatchRows
from oomcast.agent.guard.splitting.validator import NeedsCleanStartError
from oomcast.agent.guard.state import UnsuitableError, discard_gradients, is_out_of_memory
from oomcast.common.messages.text import text

_FULL = 0.9  # of the limit: with this much taken before a step begins, no row is to blame
_MAX_EMPTY_STEPS = 3  # in a row with every row skipped: then the rows are not what is wrong


@dataclasses.dataclass
class _Entry:
    micro_batch: MicroBatch
    kept: BatchBackup | None
    snapshot: StateSnapshot | None
    skipped: set[int] = dataclasses.field(default_factory=set)


class StepRunner:
    def __init__(
        self, context: GuardContext, save: Callable[[], str | None] = lambda: None
    ) -> None:
        self.context, self._save = context, save
        self._chooser, self._passes = StrategyChooser(context), PassRunner(context)
        self._entries: list[_Entry] = []
        self._index = 0  # of the entry under way
        self._choice: Strategy | None = None
        self._updated = self._trained = False
        self._empty_steps = self._last_resorts = 0
        self._suspect: tuple[type, str] | None = None  # the last error blamed on a technique
        self._allocated = 0  # at the step's start
        context.log.write_totals()  # which shows that the job is guarded, even if it is killed

    def micro_batch(self, micro_batch: MicroBatch, last: bool) -> Any:
        """Its loss, or None if it was skipped. The gradients are complete after the `last`."""
        context = self.context
        if not self._entries:
            self._begin()
        redoes = context.ranks.redoes
        kept, snapshot = (
            (BatchBackup(micro_batch.batch), context.snapshot(micro_batch))
            if redoes
            else (None, None)
        )
        self._entries.append(_Entry(micro_batch, kept, snapshot))
        try:
            with on_update(self._note_update):
                loss = self._until_done(last)
        except BaseException:
            self._entries = []
            raise
        if last:
            self._end()
        return loss

    def reset(self) -> None:
        """The step under way has ended without its last micro-batch."""
        self._entries = []

    def _begin(self) -> None:
        self._updated = self._trained = False
        self._last_resorts, self._allocated = 0, self.context.gauge.allocated()
        self.context.gauge.refresh(self.context.log.step)
        self.context.ranks.begin_step()

    def _end(self) -> None:
        self._entries = []
        self._empty_steps = 0 if self._trained else self._empty_steps + 1
        self.context.memory.step_ended()
        self.context.log.end_step()

    def _note_update(self) -> None:
        self._updated = True
        if self.context.ranks.redoes:  # DeepSpeed's update follows the last part, as it should
            self._chooser.refused |= {SPLIT, CACHED}

    def _until_done(self, last: bool) -> Any:
        again = False
        while True:
            failed = None
            try:
                loss = self._attempt(last, again)
            except Exception as error:
                if (failed := self._failed_attempt(error)) is None:
                    raise
            # Only out here has the exception let go of the failed pass's tensors.
            vote = self._recover(failed) if failed else self.context.ranks.succeeded(last)
            if vote == Vote.DONE:
                return loss
            if failed is None:
                self._release()
            if vote != Vote.REDO:
                self._stop(failed, orderly=vote == Vote.STOP)
            again = True

    def _attempt(self, last: bool, again: bool) -> Any:
        final = len(self._entries) - 1
        self._trained &= not again
        for self._index in range(0 if again else final, final + 1):
            entry, self._choice, self._passes.part = self._entries[self._index], None, None
            if again and entry.snapshot:
                entry.snapshot.restore(logs=self._index == 0)
            batch = entry.kept.batch() if again and entry.kept else entry.micro_batch.batch
            rows = BatchRows(batch, self.context.config)
            self._choice = self._chooser.choose(
                entry.micro_batch, rows, self._index == 0, entry.skipped
            )
            loss = self._passes.run(
                entry.micro_batch, rows, self._choice, last and self._index == final
            )
            self._trained |= loss is not None
        return loss

    def _failed_attempt(self, error: Exception) -> FailedAttempt | None:
        """None for an error that is the job's own."""
        part = self._passes.part
        if isinstance(error, NeedsCleanStartError):
            return FailedAttempt.of(error)
        if is_out_of_memory(error):
            return FailedAttempt.of(error, part, memory=True, report=self._examine(error))
        if isinstance(error, UnsuitableError):
            return FailedAttempt.of(error, part, technique=error.technique)
        way = self._choice.way if self._choice else SPLIT  # it failed while we were choosing
        in_use = [*([way] if way != WHOLE else []), *(part.level.names[::-1] if part else [])]
        if "chunked" in in_use and through_lazy_logits(error):
            in_use = ["chunked"]
        # If it comes again without that means, it is the job's own.
        seen, self._suspect = self._suspect, (type(error), str(error))
        if in_use and self.context.ranks.redoes and not self._updated and seen != self._suspect:
            return FailedAttempt.of(error, part, technique=in_use[0])
        return None

    def _examine(self, error: Exception) -> Callable[[], None]:
        """Taking stock is slow, and so is left out while a stronger techniques remains."""
        context, part = self.context, self._passes.part
        final = part is None or (part.smallest and part.level == context.techniques.ladder[-1])
        redoes = (
            context.ranks.redoes and not context.ranks.loss_uses_collectives and not self._updated
        )
        return context.session.examine(error) if final or not redoes else lambda: None

    def _recover(self, failed: FailedAttempt) -> Vote:
        context = self.context
        intact = all(entry.kept and entry.kept.intact for entry in self._entries)
        if self._updated or not intact:
            why = "updated" if self._updated else "changed" if context.ranks.redoes else "sharded"
            failed.reason = text(f"guard.why_{why}")
            return Vote.ABORT
        self._release()
        hopeless = False
        if failed.technique:
            self._chooser.refused.add(failed.technique)
            context.techniques.refuse(failed.technique)
            technique = text(f"guard.name_{failed.technique}")
            context.log.event("refused", text("guard.refused", means=technique, error=failed.cause))
        elif failed.memory:
            hopeless = not self._strengthen(failed)
        vote = context.ranks.failed(hopeless)
        if vote == Vote.ABORT and not hopeless:
            failed.reason = text("guard.why_collective")
        if vote == Vote.REDO and failed.memory:
            context.log.redo()
        return vote

    def _strengthen(self, failed: FailedAttempt) -> bool:
        """Makes the next attempt lighter. False when nothing is left to try."""
        context, part = self.context, failed.part
        context.gauge.refresh()
        if part is not None:
            context.memory.failed(part.level, part.shape)
            if not part.smallest or part.level != context.techniques.ladder[-1]:
                return True
        self._last_resorts += 1
        if self._last_resorts == 1:  # once more, for the cache is now empty
            return True
        if (
            resident := context.gauge.allocated() + context.missing_gradients()
        ) > _FULL * context.gauge.limit:
            failed.reason = text("guard.why_full", resident=resident, limit=context.gauge.limit)
            return False
        if part is None or not context.session.skip_rows or self._empty_steps >= _MAX_EMPTY_STEPS:
            return False
        split = self._choice is not None and self._choice.way == SPLIT
        everything = range(BatchRows(self._entries[self._index].micro_batch.batch).count)
        self._entries[self._index].skipped.update(part.rows if split else everything)
        words, rows = self._blame(part)
        context.log.event("skipped", text("guard.skipped", step=context.log.step, rows=words), rows)
        return True

    def _release(self) -> None:
        discard_gradients(self.context.model)
        torch.clear_autocast_cache()
        self.context.gauge.release(self._allocated)
        self.context.session.on_redo()

    def _blame(self, part: Part | None) -> Blame:
        entry = self._entries[self._index]
        rows = BatchRows(entry.micro_batch.batch, self.context.config)
        chosen = part.rows if part and self._choice and self._choice.way == SPLIT else None
        place = self._index if entry.micro_batch.place is None else entry.micro_batch.place
        return blame(rows, chosen, self.context.session.locate(place), self._index + 1)

    def _stop(self, failed: FailedAttempt | None, orderly: bool) -> NoReturn:
        context, saved = self.context, None
        if orderly and (snapshot := self._entries[0].snapshot):
            snapshot.restore()
            saved = self._save()
        stop(context, failed, self._blame(failed.part if failed else None), saved, orderly)
