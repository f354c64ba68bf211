"""Remedies across GPUs."""

from __future__ import annotations

from oomcast.common.catalog.settings import Changes
from oomcast.common.messages.text import text
from oomcast.frontend.plan.estimate import View, scaled
from oomcast.frontend.plan.job import Job, is_plain_python
from oomcast.frontend.plan.remedies.remedy import SAME, WEIGHTING, Remedies, Remedy, has_trainer
from oomcast.frontend.plan.verdict import Result

# stage, offload, slowdown
_ZERO = (
    (2, None, 1.05),
    (3, None, 1.4),
    (2, "optimizer", 1.8),
    (3, "optimizer", 2.2),
    (3, "all", 3.0),
)
_OFFLOADED = {
    None: (),
    "optimizer": ("optimizer", "gradients"),
    "all": ("optimizer", "gradients", "weights"),
}


def launcher(job: Job, result: Result) -> Remedies:
    """Ways out of nn.DataParallel. Either leaves a GPU with what the least loaded one has now."""
    setup = result.setup
    if setup.parallelism != "data-parallel":
        return
    own = min(usage.needed_allocated for usage in result.usages) / (result.needs or 1)

    def effect(view: View) -> View:
        return scaled(view, **dict.fromkeys(view, own))

    caveat = None if setup.counts_items else text("fixes.own_rows")
    if is_plain_python(job.command) and has_trainer(result):  # a loop has to wrap its own model
        yield Remedy("ddp", text("fixes.ddp"), {"ddp": result.gpus}, effect, 0.8, caveat=caveat)
    if has_trainer(result):
        changes = {"gpus": 1, "accumulation": setup.accumulation * result.gpus}
        harm, caveat = (SAME, None) if setup.counts_items else (WEIGHTING, text("fixes.mean_loss"))
        title = text("fixes.one_card")
        yield Remedy("one-card", title, changes, effect, 0.8 * result.gpus, harm, caveat)


def _sharded(view: View, before: int, after: int, world: int) -> View:
    """ZeRO shards the optimizer from stage 1, gradients from 2, and weights at 3."""
    kinds = ("optimizer", "gradients", "weights")[before:after]
    return scaled(view, **dict.fromkeys(kinds, 1 / world))


def zero(job: Job, result: Result) -> Remedies:
    setup, world = result.setup, result.setup.world_size
    stage = {"ddp": 0, "zero1": 1, "zero2": 2, "zero3": 3}.get(setup.parallelism)
    if stage is None or not has_trainer(result):
        return
    masters = 0 if stage else 12 * setup.trainable / world  # DeepSpeed's state is always fp32
    for target, offload, slowdown in _ZERO:
        done = (
            target == stage and len(setup.offload) >= {None: 0, "optimizer": 1, "all": 2}[offload]
        )
        if target < stage or done or (target == 3 and setup.quantization):
            continue

        def effect(view: View, target: int = target, offload: str | None = offload) -> View:
            view = _sharded(view, stage, target, world)
            view["optimizer"] = max(view["optimizer"], masters)
            return scaled(view, **dict.fromkeys(_OFFLOADED[offload], 0.05))

        changes: Changes = {"zero": target} | ({"offload": offload} if offload else {})
        title = text(f"fixes.offload_{offload}" if offload else "fixes.zero", stage=target)
        caveat = None if stage else text("fixes.needs", package="deepspeed")
        yield Remedy("zero", title, changes, effect, slowdown, caveat=caveat)


def more_gpus(job: Job, result: Result) -> Remedies:
    setup, now = result.setup, result.gpus
    stage = {"zero1": 1, "zero2": 2, "zero3": 3, "fsdp1": 3, "fsdp2": 3}.get(setup.parallelism)
    if setup.parallelism == "device-map":
        stage = 3
    for factor in (2, 4, 8) if stage else ():
        changes: Changes = {"gpus": now * factor}
        same = setup.parallelism == "device-map"
        if not same and setup.accumulation % factor == 0 and has_trainer(result):
            changes["accumulation"], same = setup.accumulation // factor, True

        def effect(view: View, factor: int = factor, stage: int = stage or 0) -> View:
            return _sharded(view, 0, stage, factor)

        larger = text("fixes.larger_batch", factor=factor)
        yield Remedy(
            "cards", text("fixes.cards", count=now * factor), changes, effect, 1 / factor,
            SAME if same else WEIGHTING, None if same else larger,
            more_gpus=True,
        )  # fmt: skip
