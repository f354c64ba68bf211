"""Remedies that people often try, and why they would not help this job."""

from __future__ import annotations

from oomcast.common.messages.text import Text, text
from oomcast.frontend.plan.estimate import STATE, views
from oomcast.frontend.plan.verdict import Result

_SHARDED = ("fsdp1", "fsdp2", "zero3")


def futile_remedies(result: Result) -> list[Text]:
    usage, setup = result.fullest, result.setup
    if usage is None or result.failure is None:
        return []
    moments = views(result)
    transient = max(
        sum(size for kind, size in view.items() if kind not in STATE) for view in moments
    )
    remedies = []
    if result.cause == "leak":
        return [text("futile.leak")]
    if usage.needed_allocated > usage.limit:
        remedies.append(text("futile.allocator", over=usage.needed_allocated - usage.limit))
    else:
        remedies.append(text("futile.empty_cache"))
    if result.cause in ("weights", "optimizer", "data-parallel"):
        remedies.append(text("futile.batch"))
    elif result.cause == "evaluation" and _collects_logits(result):
        remedies.append(text("futile.eval_batch"))
    elif setup.batch_size == 1:
        remedies.append(text("futile.accumulation"))
    if transient > usage.limit and setup.parallelism not in ("device-map", "data-parallel"):
        remedies.append(text("futile.cards_passing", size=transient))
    elif setup.parallelism in ("ddp", "data-parallel"):
        remedies.append(text("futile.cards_copies"))
    elif setup.parallelism not in ("single", "device-map", *_SHARDED) and result.cause == "weights":
        remedies.append(text("futile.cards_stage", stage=setup.parallelism[-1]))
    return remedies


def _collects_logits(result: Result) -> bool:
    """A live tensor of logits with more rows than a batch has is the pile, and not the batch."""
    assert result.failure is not None
    tensors = [*result.failure.moment.tensors, *filter(None, [result.failure.tensor])]
    rows = result.setup.eval_batch_size or 1
    return any(t.kind == "logits" and len(t.shape) == 3 and t.shape[0] > rows for t in tensors)
