"""What the guard knows about one model, gathered once."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from oomcast.agent.guard.distributed import ranks_of
from oomcast.agent.guard.micro_batch import Snapshot, Work
from oomcast.agent.guard.planning.memory import Gauge, MemoryModel
from oomcast.agent.guard.planning.planner import Part, Planner
from oomcast.agent.guard.session import Log, Session
from oomcast.agent.guard.splitting.rows import Shape
from oomcast.agent.guard.state import batch_statistics
from oomcast.agent.guard.techniques.levels import Level, Means

_MARGIN = 1.05  # on what a pass needs, for rounding and for rows unlike those measured
_RESERVE = 0.02  # of the limit, for the allocator's gaps


class Kit:
    def __init__(self, model: Any, session: Session, log: Log, training: bool = True) -> None:
        """`model` is the outermost wrapper, such as DDP."""
        self.model, self.session, self.log = model, session, log
        self.ranks = ranks_of(model, session.hollow, training)
        replicated = isinstance(model, torch.nn.parallel.DistributedDataParallel)
        self.core = model.module if replicated else model
        configs = (vars(module).get("config") for module in model.modules())
        self.config = next((c for c in configs if hasattr(c, "model_type")), None)
        self.means = Means(model, log, whole_weights=self.ranks.whole_weights, training=training)
        self.gauge = Gauge(model, session.memory_limit)
        self.memory = MemoryModel(self.means)
        self.statistics = batch_statistics(model)

    def parameters(self) -> list[Any]:
        return [parameter for parameter in self.model.parameters() if parameter.requires_grad]

    def snapshot(self, work: Work) -> Snapshot:
        return Snapshot(self.gauge.devices, self.statistics, work.owner)

    def planner(self, less: float = 0.0) -> Planner:
        """For the memory that is free now, `less` what will be taken between the parts."""
        room = (1 - _RESERVE) * self.gauge.limit - self.gauge.allocated() - less
        cautious = not self.ranks.redoes or self.ranks.talks

        def may_fit(level: Level, shape: Shape) -> bool:
            return _MARGIN * self.memory.need(level, shape, cautious) < room

        def fits(level: Level, shape: Shape) -> bool:
            return may_fit(level, shape) and not self.memory.risky(level, shape)

        return Planner(self.means.ladder, fits, may_fit)

    def missing_gradients(self) -> int:
        if self.ranks.lockstep:  # they are sharded, and kept elsewhere
            return 0
        return sum(p.numel() * p.element_size() for p in self.parameters() if p.grad is None)

    @contextlib.contextmanager
    def measuring(self, part: Part) -> Iterator[None]:
        before = self.gauge.take()[1]
        yield
        peak, after = self.gauge.take()
        held = peak - before
        # A peak that is mostly new gradients says nothing of how memory grows with the batch.
        if held > 0 and 2 * (after - before) < held:
            self.memory.observe(part.level, part.shape, held)
