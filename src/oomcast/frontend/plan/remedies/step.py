"""Remedies for what one step holds: activations, attention and logits."""

from __future__ import annotations

from oomcast.common.capture.memory import Leak, Step
from oomcast.common.catalog.settings import Changes
from oomcast.common.messages.text import text
from oomcast.frontend.plan.estimate import TRANSIENT, View, scaled, views, with_length, with_rows
from oomcast.frontend.plan.job import Job
from oomcast.frontend.plan.remedies.remedy import (
    DATA,
    SAME,
    WEIGHTING,
    Remedies,
    Remedy,
    has_trainer,
)
from oomcast.frontend.plan.settings import lengths
from oomcast.frontend.plan.verdict import Result
from oomcast.frontend.plan.versions import release

SHORTEST = 32


def _peak_phase(result: Result) -> str:
    return result.fullest.peak.phase if result.fullest and result.fullest.peak else ""


def _emptied(view: View) -> View:
    return scaled(view, **dict.fromkeys((*TRANSIENT, "buffers"), 0.0))


def leak(job: Job, result: Result) -> Remedies:
    leak = result.capture.last(Leak)
    if leak is None or not leak.holder:
        return
    holder, kept = leak.holder.partition(" (")[0], leak.bytes_per_step * result.coverage.steps
    kind = leak.tensor.kind if leak.tensor else "activations"
    yield Remedy(
        "leak", text("fixes.release", holder=holder), {"release": holder},
        lambda view: view | {kind: max(view.get(kind, 0) - kept, 0)},
        caveat=text("fixes.kept_in_ram", size=kept),
    )  # fmt: skip


def evaluation(job: Job, result: Result) -> Remedies:
    if _peak_phase(result) != "evaluation" or not has_trainer(result):
        return
    peak = views(result)[0]

    def effect(view: View) -> View:
        return _emptied(view) if view["logits"] >= peak["logits"] else view

    small: Changes = {"eval_batch_size": 1} if result.setup.eval_batch_size != 1 else {}
    yield Remedy(
        "evaluation", text("fixes.eval_offload"), small | {"eval_accumulation": 1}, effect,
        1.02, caveat=text("fixes.eval_ram"),
    )  # fmt: skip
    yield Remedy(
        "metrics", text("fixes.eval_loss"), small | {"eval_loss_only": True}, effect,
        1.03, caveat=text("fixes.no_metrics"),
    )  # fmt: skip


def batch(job: Job, result: Result) -> Remedies:
    setup = result.setup
    rows = setup.batch_size or 1
    held = max(view["gradients"] for view in views(result))  # between micro-batches too
    divisors = [size for size in range(rows - 1, 0, -1) if rows % size == 0]
    for size in dict.fromkeys([*divisors[:4], *divisors[-1:]]):
        changes, harm, caveat = {"batch_size": size}, WEIGHTING, text("fixes.fewer_rows")
        title = text("fixes.batch", size=size)
        if has_trainer(result):
            changes["accumulation"] = setup.accumulation * rows // size
            title = text("fixes.micro_batch", size=size, accumulation=changes["accumulation"])
            harm, caveat = SAME if setup.counts_items else WEIGHTING, text("fixes.mean_loss")

        def effect(view: View, ratio: float = size / rows) -> View:
            return with_rows(view, ratio) | {"gradients": held}

        slowdown = 1 + 0.03 * (rows / size) ** 0.5
        yield Remedy("batch", title, changes, effect, slowdown, harm, caveat if harm else None)


def length(job: Job, result: Result) -> Remedies:
    steps = lengths(result)
    shapes = [name for s in result.capture.all(Step)[:20] if s.batch for name in s.batch.shapes]
    if not steps or any("pixel" in name or "image" in name for name in shapes):
        return  # cutting through an image's tokens breaks the batch
    longest = max(steps)
    caps = [base * 2**power for power in range(4, 20) for base in (2, 3)]
    typical = result.fullest.typical_length if result.fullest else 0
    floor = max(SHORTEST, min(longest // 8, typical))
    for cap in sorted((cap for cap in caps if floor <= cap < longest), reverse=True):
        share = sum(length > cap for length in steps) / len(steps)

        def effect(view: View, ratio: float = cap / longest) -> View:
            return with_length(view, ratio)

        yield Remedy(
            "length", text("fixes.length", length=cap), {"max_length": cap}, effect,
            1.0, WEIGHTING if share <= 0.1 else DATA, text("fixes.cuts", share=share),
        )  # fmt: skip


def guard(job: Job, result: Result) -> Remedies:
    if job.recipe is not None or result.started.guard or result.cause == "leak":
        return
    rows, layers = result.setup.batch_size or 1, result.setup.layers or 16
    saved = 1.0 if result.setup.checkpointing else 2 / layers + 1 / 30

    def effect(view: View) -> View:
        return scaled(with_rows(view, 1 / rows), logits=0.1, activations=saved)

    slowdown = 1.1 if result.cause in ("long-batch", "logits") else 1.35
    yield Remedy("guard", text("fixes.guard"), {"guard": True}, effect, slowdown)


def checkpointing(job: Job, result: Result) -> Remedies:
    ignored = any(note.text.id == "findings.checkpointing" for note in result.notes("finding"))
    if result.setup.checkpointing or ignored:
        return
    layers = result.setup.layers or 16
    changes: Changes = {"checkpointing": True}
    old = () < release(result.setup.versions.get("transformers", "")) < (5,)
    if old and result.setup.framework == "trainer" and job.framework is None:
        changes["gradient_checkpointing_kwargs"] = {"use_reentrant": False}  # for frozen inputs

    def effect(view: View) -> View:
        """One layer at a time, and each layer's input: about a thirtieth of what it saves."""
        return scaled(view, activations=2 / layers + 1 / 30, attention=2.5 / layers)

    yield Remedy("checkpointing", text("fixes.checkpointing"), changes, effect, 1.3)


def kernels(job: Job, result: Result) -> Remedies:
    setup = result.setup
    if setup.attention == "eager":
        title, changes = text("fixes.attention"), {"attention": "sdpa"}
        yield Remedy("attention", title, changes, lambda view: scaled(view, attention=0.02), 0.9)
    # Without the count of items, the loss is the script's own, and may need the logits.
    if has_trainer(result) and setup.counts_items and not setup.fused_loss:
        caveat = None if job.framework == "axolotl" else text("fixes.needs", package="liger-kernel")
        yield Remedy(
            "loss", text("fixes.fused_loss"), {"fused_loss": True},
            lambda view: scaled(view, logits=0.05), caveat=caveat,
        )  # fmt: skip


def allocator(job: Job, result: Result) -> Remedies:
    if "expandable_segments:True" not in result.setup.allocator:
        changes = {"allocator": "expandable_segments:True"}
        yield Remedy("allocator", text("fixes.allocator"), changes, lambda view: view)
