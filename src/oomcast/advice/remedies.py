"""What could be changed in a job that does not fit, with a rough effect and cost for each.

Effects and slowdowns are rules of thumb. They order the candidates, and a forecast decides.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from oomcast.advice.estimate import PASSING, View, scaled, views, with_length, with_rows
from oomcast.advice.job import Changes, Job, is_plain_python
from oomcast.advice.settings import lengths
from oomcast.advice.stack import release
from oomcast.advice.verdict import Result
from oomcast.capture.memory import Leak, Step
from oomcast.catalog.text import Text, text

SAME, NUMERICS, WEIGHTING, METHOD, DATA = 0, 1, 2, 3, 4  # how far the training is changed
SHORTEST = 32
_LIGHT_OPTIMIZERS = ("8bit", "adafactor", "sgd", "paged", "cpu")


@dataclass(frozen=True)
class Remedy:
    name: str  # a fix holds at most one remedy of each name
    title: Text
    changes: Changes
    effect: Callable[[View], View]
    slowdown: float = 1.0
    harm: int = SAME
    caveat: Text | None = None
    more_cards: bool = False


Remedies = Iterator[Remedy]


def _has_trainer(result: Result) -> bool:
    return result.setup.framework != "plain"


def _peak_phase(result: Result) -> str:
    return result.fullest.peak.phase if result.fullest and result.fullest.peak else ""


def _emptied(view: View) -> View:
    return scaled(view, **dict.fromkeys((*PASSING, "buffers"), 0.0))


def _batch(job: Job, result: Result) -> Remedies:
    setup = result.setup
    rows = setup.batch_size or 1
    held = max(view["gradients"] for view in views(result))  # between micro-batches too
    divisors = [size for size in range(rows - 1, 0, -1) if rows % size == 0]
    for size in dict.fromkeys([*divisors[:4], *divisors[-1:]]):
        changes, harm, caveat = {"batch_size": size}, WEIGHTING, text("fixes.fewer_rows")
        title = text("fixes.batch", size=size)
        if _has_trainer(result):
            changes["accumulation"] = setup.accumulation * rows // size
            title = text("fixes.micro_batch", size=size, accumulation=changes["accumulation"])
            harm, caveat = SAME if setup.counts_items else WEIGHTING, text("fixes.mean_loss")

        def effect(view: View, ratio: float = size / rows) -> View:
            return with_rows(view, ratio) | {"gradients": held}

        slowdown = 1 + 0.03 * (rows / size) ** 0.5
        yield Remedy("batch", title, changes, effect, slowdown, harm, caveat if harm else None)


def _checkpointing(job: Job, result: Result) -> Remedies:
    if result.setup.checkpointing:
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


def _kernels(job: Job, result: Result) -> Remedies:
    setup = result.setup
    if setup.attention == "eager":
        title, changes = text("fixes.attention"), {"attention": "sdpa"}
        yield Remedy("attention", title, changes, lambda view: scaled(view, attention=0.02), 0.9)
    # Without the count of items, the loss is the script's own, and may need the logits.
    if _has_trainer(result) and setup.counts_items and not setup.fused_loss:
        caveat = None if job.framework == "axolotl" else text("fixes.needs", package="liger-kernel")
        yield Remedy(
            "loss", text("fixes.fused_loss"), {"fused_loss": True},
            lambda view: scaled(view, logits=0.05), caveat=caveat,
        )  # fmt: skip


def _precision(job: Job, result: Result) -> Remedies:
    setup, card = result.setup, result.card
    half = "bf16" if card is None or card.capability >= (8, 0) else "fp16"
    if setup.dtype != "float32" or setup.quantization:
        return
    changes: Changes = {"precision": half} if _has_trainer(result) and not setup.autocast else {}
    passing = 0.9 if setup.autocast else 0.6
    if half == "fp16" and not setup.lora_rank:  # fp16 weights cannot be trained directly
        if changes:
            yield Remedy(
                "precision", text("fixes.autocast", precision=half), changes,
                lambda view: scaled(view, activations=0.7), 0.6, NUMERICS, text("fixes.rounding"),
            )  # fmt: skip
        return
    dtype = "bfloat16" if half == "bf16" else "float16"
    state = 1.0 if setup.lora_rank else 0.5
    factors = {"weights": 0.5, "gradients": state, "optimizer": state, "activations": passing}
    yield Remedy(
        "precision", text("fixes.dtype", dtype=dtype), changes | {"dtype": dtype},
        lambda view: scaled(view, buffers=0.2, **factors), 0.9, NUMERICS,
        text("fixes.rounding" if setup.lora_rank else "fixes.half_updates"),
    )  # fmt: skip


def _optimizer(job: Job, result: Result) -> Remedies:
    setup = result.setup
    light = any(word in setup.optimizer.lower() for word in _LIGHT_OPTIMIZERS)
    if light or not setup.parallelism.startswith(("single", "d")):
        return
    state = 2.1 * setup.trainable
    yield Remedy(
        "optimizer", text("fixes.adam_8bit"), {"optimizer": "adamw_bnb_8bit"},
        lambda view: view | {"optimizer": min(view["optimizer"], state)},
        1.02, NUMERICS, text("fixes.state_8bit"),
    )  # fmt: skip
    yield Remedy(
        "adafactor", text("fixes.adafactor"), {"optimizer": "adafactor"},
        lambda view: scaled(view, optimizer=0.1), 1.1, METHOD, text("fixes.other_optimizer"),
    )  # fmt: skip


def _adapters(job: Job, result: Result) -> Remedies:
    setup = result.setup
    full = setup.trainable > setup.parameters / 2
    lora: Changes = {"lora": 16} if full else {}
    state = dict.fromkeys(("gradients", "optimizer"), 0.02 if full else 1.0)
    if full and setup.model_type:
        yield Remedy(
            "adapters", text("fixes.lora"), lora,
            lambda view: scaled(view, activations=1.3, **state), 0.9, METHOD, text("fixes.frozen"),
        )  # fmt: skip
    if setup.model_type and not setup.quantization and setup.parallelism in ("single", "ddp"):
        width = 4 if setup.dtype == "float32" else 2
        embeddings = 2 * setup.vocabulary * setup.hidden  # these are not quantized
        weights = 0.53 * max(setup.parameters - embeddings, 0) + width * embeddings

        def effect(view: View) -> View:
            return scaled(view, **state) | {"weights": min(view["weights"], weights)}

        yield Remedy(
            "adapters", text("fixes.qlora" if full else "fixes.quantize"),
            lora | {"quantization": "4bit"}, effect, 1.4, METHOD, text("fixes.quantized"),
        )  # fmt: skip


def _length(job: Job, result: Result) -> Remedies:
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


def _evaluation(job: Job, result: Result) -> Remedies:
    if _peak_phase(result) != "evaluation" or not _has_trainer(result):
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


def _allocator(job: Job, result: Result) -> Remedies:
    if "expandable_segments:True" not in result.setup.allocator:
        changes = {"allocator": "expandable_segments:True"}
        yield Remedy("allocator", text("fixes.allocator"), changes, lambda view: view)


def _leak(job: Job, result: Result) -> Remedies:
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


def _guard(job: Job, result: Result) -> Remedies:
    if job.recipe is not None or result.started.guard or result.cause == "leak":
        return
    rows, layers = result.setup.batch_size or 1, result.setup.layers or 16
    saved = 1.0 if result.setup.checkpointing else 2 / layers + 1 / 30

    def effect(view: View) -> View:
        return scaled(with_rows(view, 1 / rows), logits=0.1, activations=saved)

    slowdown = 1.1 if result.cause in ("long-batch", "logits") else 1.35
    yield Remedy("guard", text("fixes.guard"), {"guard": True}, effect, slowdown)


def _launcher(job: Job, result: Result) -> Remedies:
    if result.setup.parallelism == "data-parallel" and is_plain_python(job.command):
        own = min(usage.needed_allocated for usage in result.usages) / (result.needs or 1)
        yield Remedy(
            "cards", text("fixes.ddp"), {"ddp": result.gpus},
            lambda view: scaled(view, **dict.fromkeys(view, own)), 0.8,
        )  # fmt: skip


def _sharded(view: View, before: int, after: int, world: int) -> View:
    """ZeRO shards the optimizer from stage 1, gradients from 2, and weights at 3."""
    kinds = ("optimizer", "gradients", "weights")[before:after]
    return scaled(view, **dict.fromkeys(kinds, 1 / world))


def _zero(job: Job, result: Result) -> Remedies:
    setup, world = result.setup, result.setup.world_size
    stage = {"ddp": 0, "zero1": 1, "zero2": 2, "zero3": 3}.get(setup.parallelism)
    if stage is None or not _has_trainer(result):
        return
    masters = 0 if stage else 12 * setup.trainable / world  # DeepSpeed's state is always fp32
    for target, offload, slowdown in (
        (2, None, 1.05), (3, None, 1.4), (2, "optimizer", 1.8), (3, "optimizer", 2.2), (3, "all", 3.0),
    ):  # fmt: skip
        done = (
            target == stage and len(setup.offload) >= {None: 0, "optimizer": 1, "all": 2}[offload]
        )
        if target < stage or done or (target == 3 and setup.quantization):
            continue

        def effect(view: View, target: int = target, offload: str | None = offload) -> View:
            view = _sharded(view, stage, target, world)
            view["optimizer"] = max(view["optimizer"], masters)
            gone = {
                "optimizer": ["optimizer", "gradients"],
                "all": ["optimizer", "gradients", "weights"],
            }
            return scaled(view, **dict.fromkeys(gone.get(offload or "", []), 0.05))

        changes: Changes = {"zero": target} | ({"offload": offload} if offload else {})
        title = text(f"fixes.offload_{offload}" if offload else "fixes.zero", stage=target)
        caveat = None if stage else text("fixes.needs", package="deepspeed")
        yield Remedy("zero", title, changes, effect, slowdown, caveat=caveat)


def _more_cards(job: Job, result: Result) -> Remedies:
    setup, now = result.setup, result.gpus
    stage = {"zero1": 1, "zero2": 2, "zero3": 3, "fsdp1": 3, "fsdp2": 3}.get(setup.parallelism)
    if setup.parallelism == "device-map":
        stage = 3
    for factor in (2, 4, 8) if stage else ():
        changes: Changes = {"gpus": now * factor}
        same = setup.parallelism == "device-map"
        if not same and setup.accumulation % factor == 0 and _has_trainer(result):
            changes["accumulation"], same = setup.accumulation // factor, True

        def effect(view: View, factor: int = factor, stage: int = stage or 0) -> View:
            return _sharded(view, 0, stage, factor)

        yield Remedy(
            "cards", text("fixes.cards", count=now * factor), changes, effect, 1 / factor,
            SAME if same else WEIGHTING, None if same else text("fixes.larger_batch", factor=factor),
            more_cards=True,
        )  # fmt: skip


# In the order in which effects compose. Each yields its milder remedies first.
_TABLE = (
    _leak, _evaluation, _launcher, _batch, _length, _guard, _checkpointing, _kernels, _precision,
    _adapters, _optimizer, _zero, _more_cards, _allocator,
)  # fmt: skip


def remedies(job: Job, result: Result) -> list[Remedy]:
    found = [remedy for source in _TABLE for remedy in source(job, result)]
    if result.cause == "leak" and any(remedy.name == "leak" for remedy in found):
        return [remedy for remedy in found if remedy.name in ("leak", "batch", "checkpointing")]
    return found
