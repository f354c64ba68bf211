"""Words a forecast, in the sentences that the terminal, JSON and HTML reports share."""

from __future__ import annotations

import shlex
from collections.abc import Sequence

from oomcast.common.capture.advice import Fix, MaxFit, Searched
from oomcast.common.capture.guard import GuardEvent
from oomcast.common.capture.memory import Failure, Leak, Usage
from oomcast.common.catalog.gpus import GpuSpec, option_name
from oomcast.common.messages.text import Text, text
from oomcast.common.terms import NoteKind
from oomcast.frontend.diagnosis import title
from oomcast.frontend.diagnosis.causes import TRANSIENT
from oomcast.frontend.plan.max_fit import gpus_that_would_do
from oomcast.frontend.plan.verdict import Result, located
from oomcast.frontend.plan.versions import too_old
from oomcast.frontend.report.sizes import exact_size

_SHOWN_VERSIONS = ("torch", "transformers")
_ONE_PROCESS = {"data-parallel": "plan.data_parallel", "device-map": "plan.device_map"}


def describe_gpus(result: Result) -> Text:
    """Name the GPUs of the forecast, with their number, size and any memory limit."""
    gpu_spec, limit = result.gpu_spec, result.started.memory_limit
    name, size = (gpu_spec.name, gpu_spec.capacity) if gpu_spec else ("GPU", result.room)
    kind = "plan.cards" if result.gpus > 1 else "plan.card"
    found = text(kind, count=result.gpus, name=name, size=size)
    return text("plan.limited", cards=found, limit=limit) if limit else found


def headline(result: Result) -> Text:
    failure, total = result.failure, result.coverage.total_steps
    if result.verdict == "unknown":
        return text("plan.unknown", cards=describe_gpus(result))
    if result.fits:
        spare = max(result.room - result.needs, 0)
        return text(
            f"plan.{result.verdict}", cards=describe_gpus(result), needs=result.needs, spare=spare
        )
    if failure is None:
        return text("plan.oom_guarded", cards=describe_gpus(result))
    when = text("plan.step_of" if total else "plan.step", step=failure.steps_done + 1, total=total)
    if failure.moment.phase in ("setup", "evaluation", "checkpoint"):
        when = text(f"plan.in_{failure.moment.phase}", step=failure.steps_done)
    where = text("plan.gpu_of", gpu=failure.gpu, cards=describe_gpus(result))
    return text("plan.oom", when=when, where=where if result.gpus > 1 else describe_gpus(result))


def why(result: Result) -> list[Text]:
    """Give the causes of an OOM, or the reasons why the verdict is tight or unknown."""
    if result.failure is None or not result.causes:
        return result.reasons
    first, *others = result.causes
    found = [text("plan.sentence", words=title(first.id)), *first.evidence]
    found += _details(result, result.failure)
    if parts := [text(f"plan.kind_{cause.id}") for cause in others if cause.id in TRANSIENT]:
        found.append(text("plan.large_parts", parts=parts))
    found += [text("plan.also", cause=title(c.id)) for c in others if c.id not in TRANSIENT]
    return found


def _details(result: Result, failure: Failure) -> list[Text]:
    found, batch, leak = [], failure.moment.batch, result.capture.last(Leak)
    shape = batch and (batch.shapes.get("input_ids") or next(iter(batch.shapes.values()), None))
    if batch and shape and result.cause not in ("weights", "optimizer", "leak"):
        uneven = batch.rows and result.fullest and batch.length != result.fullest.typical_length
        row = batch.rows[0] if batch.rows else None
        found.append(
            text("plan.batch_row" if uneven else "plan.batch", shape=size_of(shape), row=row)
        )
    if leak and leak.tensor and leak.tensor.site and result.cause == "leak":
        found.append(text("plan.leak_site", site=leak.tensor.site))
    later = failure.later_failures
    if later and result.cause in ("long-batch", "fragmentation"):
        found.append(text("plan.later_one" if later == 1 else "plan.later", count=later))
    if not result.started.guard:  # there the job really dies, and what came next is unknown
        found.append(text("plan.to_finish", needs=result.needs, room=result.room))
    return found


def size_of(shape: list[int]) -> str:
    return " x ".join(map(str, shape))


def breakdown(usage: Usage, result: Result) -> dict[str, int]:
    """Return a GPU's bytes at its peak: by kind of tensor, in the cache, and outside PyTorch.

    Cache beyond the limit is left out, since the allocator would have released it.
    """
    if usage.peak is None:
        return {}
    cached = max(min(usage.peak.reserved, usage.limit) - usage.peak.allocated, 0)
    return {**usage.peak.breakdown, "cached": cached, "overhead": result.overhead}


def findings(result: Result) -> list[Text]:
    """List the ways in which the job runs differently from what the user may think."""
    setup, leak = result.setup, result.capture.last(Leak)
    found = []
    if setup.parallelism in _ONE_PROCESS:
        found.append(text(_ONE_PROCESS[setup.parallelism], count=result.gpus))
    elif setup.parallelism == "single" and result.gpus > 1 and len(_used(result)) == 1:
        found.append(text("plan.one_card_used", count=result.gpus))
    if leak and result.fits:
        where = leak.holder or (leak.tensor and leak.tensor.site) or "?"
        found.append(text("plan.slow_leak", size=leak.bytes_per_step, where=where))
        if leak.fatal_step:
            found.append(text("plan.slow_leak_fatal", step=leak.fatal_step))
    # Under an unknown verdict the guesses have been given already, as its reasons.
    kinds: list[NoteKind] = ["finding"] if result.verdict == "unknown" else ["finding", "guess"]
    return found + [located(note) for kind in kinds for note in result.notes(kind)]


def _used(result: Result) -> list[Usage]:
    return [usage for usage in result.usages if usage.needed_allocated]


def assumptions(result: Result) -> list[Text]:
    notes = [located(note) for kind in ("no-card", "assumption") for note in result.notes(kind)]
    if result.gpu_spec and not result.gpu_spec.measured:
        notes.append(text("plan.card_not_measured", card=result.gpu_spec.name))
    ran = as_it_ran(result)
    return [text("plan.ran_as", parts=ran), *notes] if ran else notes


def as_it_ran(result: Result) -> list[Text | str]:
    """List the settings that the job really had, such as its dtype and attention kernel."""
    setup = result.setup
    if not setup.versions:
        return []
    parts: list[Text | str] = [
        f"{name} {setup.versions[name]}" for name in _SHOWN_VERSIONS if name in setup.versions
    ]
    kernels = "/".join(setup.attention_kernels) or setup.attention
    optional = (
        (setup.dtype, text("plan.as_weights", dtype=setup.quantization or setup.dtype)),
        (setup.autocast, f"{setup.autocast} autocast"),
        (setup.lora_rank, f"LoRA r={setup.lora_rank}"),
        (setup.batch_size, text("plan.as_batch", rows=setup.batch_size, times=setup.accumulation)),
        (kernels, text("plan.as_attention", kernel=kernels)),
        (
            setup.layers,
            text("plan.as_checkpointing" if setup.checkpointing else "plan.as_saving_all"),
        ),
        (setup.fused_loss, text("fixes.fused_loss")),
        (setup.optimizer, setup.optimizer),
        (setup.parallelism != "single", setup.parallelism),
        (setup.offload, text("plan.as_offload", what=setup.offload)),
        (result.started.guard, "oomcast run"),
        (True, setup.allocator or text("plan.as_default_allocator")),
    )
    return parts + [words for present, words in optional if present]


def covered(result: Result) -> list[Text]:
    """Say which steps and phases of the run were forecast."""
    coverage = result.coverage
    kind = "steps_of" if coverage.total_steps else "steps" if coverage.steps else "no_steps"
    replayed = text("plan.replayed", ran=coverage.executed)
    how = replayed if coverage.executed < coverage.steps else ""
    found = [
        text(f"plan.covered_{kind}", steps=coverage.steps, total=coverage.total_steps, how=how)
    ]
    if phases := [text(f"plan.phase_{phase}") for phase in coverage.phases]:
        found.append(text("plan.sentence", words=phases))
    if coverage.first_step > 1:
        found.append(text("plan.resumed", step=coverage.first_step))
    if not coverage.order_known:
        found.append(text("plan.order_unknown"))
    return found


def host_memory(result: Result) -> Text | None:
    """Say how much RAM a node needs, if it has several ranks or the job offloads."""
    if not result.node_ram or not (result.setup.ranks_per_node > 1 or result.setup.offload):
        return None
    stages = [text(f"plan.host_{stage}", size=size) for stage, size in result.node_ram.items()]
    return text("plan.host", stages=stages)


def guard_techniques(result: Result) -> list[Text]:
    """Say what `oomcast run` would have to do, by the first event of each kind."""
    first = {event.kind: event.text for event in reversed(result.capture.all(GuardEvent))}
    return [words for words in reversed(first.values()) if words not in result.reasons]


def fix_summary(fix: Fix) -> Text:
    speed = text("fixes.same_speed")
    if abs(fix.slowdown - 1) > 0.1:
        speed = text("fixes.slower" if fix.slowdown > 1 else "fixes.faster", times=fix.slowdown)
    same = text("fixes.same" if fix.same_training else "fixes.not_same")
    return text("fixes.summary", needs=fix.needs, speed=speed, same=same)


def max_fit_sentences(most: MaxFit) -> list[Text]:
    name = f"plan.most_{most.what}" + ("_none" if most.value is None else "")
    unanswered = most.value is None and most.note is not None
    found = [] if unanswered else [text(name, value=most.value, needs=most.needs)]
    if most.fails_at is not None and not unanswered:
        found.append(text("plan.most_fails", value=most.fails_at))
    return [*found, *filter(None, [most.note])]


def next_command(result: Result) -> tuple[Text, str]:
    """Choose the command that the reader should run next. Returns its label, and the command."""
    asked = result.asked
    if too_old(result.setup):
        return text("plan.next_recipe"), "oomcast plan --model Qwen3-8B --lora 16 --batch 4"
    if result.verdict == "unknown":
        if result.crash is not None and result.crash.ours:
            return text("plan.next_report"), "oomcast env"
        return text("plan.next_mend"), _plan(result, ["--show-output"])
    if result.notes("no-card") and (found := gpus_that_would_do(result)):
        return text("plan.next_card"), _plan(result, gpu_spec=found[0])
    if result.fixes:
        if command := result.fixes[0].command:
            return text("plan.next_fixed"), shlex.join(command)
        return text("plan.next_edit"), _plan(result, changes=False)
    if not result.fits and not result.capture.all(Searched):
        return text("plan.next_search"), _plan(result)
    if not result.fits:
        return text("plan.next_size"), _plan(result, ["--no-fixes", "--max", "card"])
    if asked.recipe is not None and result.most:
        return text("plan.next_script"), "oomcast plan -- python train.py"
    if asked.recipe is not None:
        return text("plan.next_most"), _plan(result, ["--max", "batch"])
    if asked.changes:
        return text("plan.next_keep"), _plan(result, changes=False)
    return text("plan.next_run"), shlex.join(["oomcast", "run", "--", *asked.command])


def _plan(
    result: Result, more: Sequence[str] = (), gpu_spec: GpuSpec | None = None, changes: bool = True
) -> str:
    """Write the `oomcast plan` command of this forecast, with `more` options.

    `changes=False` leaves out its `--set` options.
    """
    started, asked, words = result.started, result.asked, ["oomcast", "plan"]
    if gpu_spec := gpu_spec or started.gpu_spec:
        words += ["--gpu", option_name(gpu_spec, started.gpus)]
    if started.memory_limit:
        words += ["--memory-limit", exact_size(started.memory_limit)]
    for key, value in asked.changes.items() if changes else ():
        words += ["--set", f"{key}={value}"]
    return shlex.join([*words, *more, *(asked.recipe or ["--", *asked.command])])
