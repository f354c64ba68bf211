"""The guard for one Trainer, in a script that is not started by `oomcast run`."""

from __future__ import annotations

import transformers.trainer

from oomcast.agent.guard import trainer


class GuardCallback(transformers.TrainerCallback):
    """`Trainer(..., callbacks=[GuardCallback()])` guards that trainer's training and evaluation.

    With `skip_rows`, a row that does not fit even with every memory-saving technique is left out
    and logged, and the job goes on.
    """

    def __init__(self, skip_rows: bool = False) -> None:
        self.oomcast_skip_rows = skip_rows
        trainer.install()
