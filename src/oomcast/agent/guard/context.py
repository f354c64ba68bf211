"""What the guard knows about one model, gathered once."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from oomcast.agent.guard.distributed import ranks_of
from oomcast.agent.guard.micro_batch import MicroBatch, StateSnapshot
from oomcast.agent.guard.planning.memory import MemoryGauge, MemoryModel
from oomcast.agent.guard.planning.planner import Part, PartPlanner
from oomcast.agent.guard.session import GuardLog, GuardSession
from oomcast.agent.guard.splitting.rows import Shape
from oomcast.agent.guard.state import batch_statistics
from oomcast.agent.guard.techniques.levels import Level, MemoryTechniques

_MARGIN = 1.05  # on what a pass needs, for rounding and for rows unlike those measured
_RESERVE = 0.02  # of the limit, for the allocator's gaps


class GuardContext:
    def __init__(
        self, model: Any, session: GuardSession, log: GuardLog, training: bool = True
    ) -> None:
        """`model` is the outermost wrapper, such as DDP."""
        self.model, self.session, self.log = model, session, log
        self.ranks = ranks_of(model, session.fake, training)
        replicated = isinstance(model, torch.nn.parallel.DistributedDataParallel)
        self.core = model.module if replicated else model
        configs = (vars(module).get("config") for module in model.modules())
        self.config = next((c for c in configs if hasattr(c, "model_type")), None)
        self.techniques = MemoryTechniques(
            model, log, whole_weights=self.ranks.whole_weights, training=training
        )
        self.gauge = MemoryGauge(model, session.memory_limit)
        self.memory = MemoryModel(self.techniques)
        self.statistics = batch_statistics(model)

    def parameters(self) -> list[Any]:
        return [parameter for parameter in self.model.parameters() if parameter.requires_grad]

    def snapshot(self, micro_batch: MicroBatch) -> StateSnapshot:
        return StateSnapshot(self.gauge.devices, self.statistics, micro_batch.owner)

    def planner(self, less: float = 0.0) -> PartPlanner:
        """For the memory that is free now, `less` what will be taken between the parts."""
        room = (1 - _RESERVE) * self.gauge.limit - self.gauge.allocated() - less
        cautious = not self.ranks.redoes or self.ranks.loss_uses_collectives

        def may_fit(level: Level, shape: Shape) -> bool:
            return _MARGIN * self.memory.need(level, shape, cautious) < room

        def fits(level: Level, shape: Shape) -> bool:
            return may_fit(level, shape) and not self.memory.risky(level, shape)

        return PartPlanner(self.techniques.ladder, fits, may_fit)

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
