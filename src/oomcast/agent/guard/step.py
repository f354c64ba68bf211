"""One optimizer step's forward and backward passes, redone with stronger means if they fail."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any, NoReturn

import torch

from oomcast.agent.guard.context import Kit
from oomcast.agent.guard.distributed import Vote
from oomcast.agent.guard.failed_attempt import Blame, Setback, blame, stop, through_lazy_logits
from oomcast.agent.guard.micro_batch import Kept, Snapshot, Work, on_update
from oomcast.agent.guard.passes import Passes
from oomcast.agent.guard.planning.choice import CACHED, SPLIT, WHOLE, Choice, Chooser
from oomcast.agent.guard.planning.planner import Part
from oomcast.agent.guard.splitting.rows import Rows
from oomcast.agent.guard.splitting.validator import NeedsCleanStartError
from oomcast.agent.guard.state import UnsuitableError, discard_gradients, is_out_of_memory
from oomcast.common.messages.text import text

_FULL = 0.9  # of the limit: with this much taken before a step begins, no row is to blame
_MOST_EMPTY_STEPS = 3  # in a row with every row skipped: then the rows are not what is wrong


@dataclasses.dataclass
class _Entry:
    work: Work
    kept: Kept | None
    snapshot: Snapshot | None
    skipped: set[int] = dataclasses.field(default_factory=set)


class Stepper:
    def __init__(self, kit: Kit, save: Callable[[], str | None] = lambda: None) -> None:
        self.kit, self._save = kit, save
        self._chooser, self._passes = Chooser(kit), Passes(kit)
        self._entries: list[_Entry] = []
        self._index = 0  # of the entry under way
        self._choice: Choice | None = None
        self._updated = self._trained = False
        self._empty_steps = self._last_resorts = 0
        self._suspect: tuple[type, str] | None = None  # the last error blamed on a means
        self._allocated = 0  # at the step's start
        kit.log.write_totals()  # which shows that the job is guarded, even if it is killed

    def micro_batch(self, work: Work, last: bool) -> Any:
        """Its loss, or None if it was skipped. The gradients are complete after the `last`."""
        kit = self.kit
        if not self._entries:
            self._begin()
        redoes = kit.ranks.redoes
        kept, snapshot = (Kept(work.batch), kit.snapshot(work)) if redoes else (None, None)
        self._entries.append(_Entry(work, kept, snapshot))
        try:
            with on_update(self._note_update):
                loss = self._until_done(last)
        except BaseException:
            self._entries = []
            raise
        if last:
            self._end()
        return loss

    def forget(self) -> None:
        """The step under way has ended without its last micro-batch."""
        self._entries = []

    def _begin(self) -> None:
        self._updated = self._trained = False
        self._last_resorts, self._allocated = 0, self.kit.gauge.allocated()
        self.kit.gauge.refresh(self.kit.log.step)
        self.kit.ranks.begin_step()

    def _end(self) -> None:
        self._entries = []
        self._empty_steps = 0 if self._trained else self._empty_steps + 1
        self.kit.memory.step_ended()
        self.kit.log.end_step()

    def _note_update(self) -> None:
        self._updated = True
        if self.kit.ranks.redoes:  # DeepSpeed's update follows the last part, as it should
            self._chooser.refused |= {SPLIT, CACHED}

    def _until_done(self, last: bool) -> Any:
        again = False
        while True:
            setback = None
            try:
                loss = self._attempt(last, again)
            except Exception as error:
                if (setback := self._setback(error)) is None:
                    raise
            # Only out here has the exception let go of the failed pass's tensors.
            vote = self._recover(setback) if setback else self.kit.ranks.succeeded(last)
            if vote == Vote.DONE:
                return loss
            if setback is None:
                self._release()
            if vote != Vote.REDO:
                self._stop(setback, orderly=vote == Vote.STOP)
            again = True

    def _attempt(self, last: bool, again: bool) -> Any:
        final = len(self._entries) - 1
        self._trained &= not again
        for self._index in range(0 if again else final, final + 1):
            entry, self._choice, self._passes.part = self._entries[self._index], None, None
            if again and entry.snapshot:
                entry.snapshot.restore(logs=self._index == 0)
            batch = entry.kept.batch() if again and entry.kept else entry.work.batch
            rows = Rows(batch, self.kit.config)
            self._choice = self._chooser.choose(entry.work, rows, self._index == 0, entry.skipped)
            loss = self._passes.run(entry.work, rows, self._choice, last and self._index == final)
            self._trained |= loss is not None
        return loss

    def _setback(self, error: Exception) -> Setback | None:
        """None for an error that is the job's own."""
        part = self._passes.part
        if isinstance(error, NeedsCleanStartError):
            return Setback.of(error)
        if is_out_of_memory(error):
            return Setback.of(error, part, memory=True, report=self._examine(error))
        if isinstance(error, UnsuitableError):
            return Setback.of(error, part, means=error.means)
        way = self._choice.way if self._choice else SPLIT  # it failed while we were choosing
        in_use = [*([way] if way != WHOLE else []), *(part.level.names[::-1] if part else [])]
        if "chunked" in in_use and through_lazy_logits(error):
            in_use = ["chunked"]
        # If it comes again without that means, it is the job's own.
        seen, self._suspect = self._suspect, (type(error), str(error))
        if in_use and self.kit.ranks.redoes and not self._updated and seen != self._suspect:
            return Setback.of(error, part, means=in_use[0])
        return None

    def _examine(self, error: Exception) -> Callable[[], None]:
        """Taking stock is slow, and so is left out while a stronger means remains."""
        kit, part = self.kit, self._passes.part
        final = part is None or (part.smallest and part.level == kit.means.ladder[-1])
        redoes = kit.ranks.redoes and not kit.ranks.talks and not self._updated
        return kit.session.examine(error) if final or not redoes else lambda: None

    def _recover(self, setback: Setback) -> Vote:
        kit = self.kit
        intact = all(entry.kept and entry.kept.intact for entry in self._entries)
        if self._updated or not intact:
            why = "updated" if self._updated else "changed" if kit.ranks.redoes else "sharded"
            setback.reason = text(f"guard.why_{why}")
            return Vote.ABORT
        self._release()
        hopeless = False
        if setback.means:
            self._chooser.refused.add(setback.means)
            kit.means.refuse(setback.means)
            means = text(f"guard.name_{setback.means}")
            kit.log.event("refused", text("guard.refused", means=means, error=setback.cause))
        elif setback.memory:
            hopeless = not self._strengthen(setback)
        vote = kit.ranks.failed(hopeless)
        if vote == Vote.ABORT and not hopeless:
            setback.reason = text("guard.why_collective")
        if vote == Vote.REDO and setback.memory:
            kit.log.redo()
        return vote

    def _strengthen(self, setback: Setback) -> bool:
        """Makes the next attempt lighter. False when nothing is left to try."""
        kit, part = self.kit, setback.part
        kit.gauge.refresh()
        if part is not None:
            kit.memory.failed(part.level, part.shape)
            if not part.smallest or part.level != kit.means.ladder[-1]:
                return True
        self._last_resorts += 1
        if self._last_resorts == 1:  # once more, for the cache is now empty
            return True
        if (resident := kit.gauge.allocated() + kit.missing_gradients()) > _FULL * kit.gauge.limit:
            setback.reason = text("guard.why_full", resident=resident, limit=kit.gauge.limit)
            return False
        if part is None or not kit.session.skip_rows or self._empty_steps >= _MOST_EMPTY_STEPS:
            return False
        split = self._choice is not None and self._choice.way == SPLIT
        everything = range(Rows(self._entries[self._index].work.batch).count)
        self._entries[self._index].skipped.update(part.rows if split else everything)
        words, rows = self._blame(part)
        kit.log.event("skipped", text("guard.skipped", step=kit.log.step, rows=words), rows)
        return True

    def _release(self) -> None:
        discard_gradients(self.kit.model)
        torch.clear_autocast_cache()
        self.kit.gauge.release(self._allocated)
        self.kit.session.on_redo()

    def _blame(self, part: Part | None) -> Blame:
        entry = self._entries[self._index]
        rows = Rows(entry.work.batch, self.kit.config)
        chosen = part.rows if part and self._choice and self._choice.way == SPLIT else None
        place = self._index if entry.work.place is None else entry.work.place
        return blame(rows, chosen, self.kit.session.locate(place), self._index + 1)

    def _stop(self, setback: Setback | None, orderly: bool) -> NoReturn:
        kit, saved = self.kit, None
        if orderly and (snapshot := self._entries[0].snapshot):
            snapshot.restore()
            saved = self._save()
        stop(kit, setback, self._blame(setback.part if setback else None), saved, orderly)
