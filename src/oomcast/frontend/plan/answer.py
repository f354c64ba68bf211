"""The entry point of `plan`: forecasts the job, gives the verdict, then searches further.

The searches, for fixes, the largest sizes, the fastest settings and other GPUs, each take more
forecasts.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from oomcast.common.capture.advice import Asked, Finding
from oomcast.common.capture.file import Writer
from oomcast.common.capture.job import AlikeLayers, Note, OldStack, Unsupported
from oomcast.common.capture.request import Request
from oomcast.common.catalog import unsupported
from oomcast.common.catalog.gpus import GpuSpec, find_gpu
from oomcast.common.catalog.settings import Changes
from oomcast.common.errors import InputError, OomcastError
from oomcast.common.messages.text import Text, text
from oomcast.common.notebook import names_a_notebook
from oomcast.common.terms import Language
from oomcast.frontend.fixes.futile import futile_remedies
from oomcast.frontend.launch.standby import Standby
from oomcast.frontend.plan import max_fit, notebook, rollouts, stack, which_gpu
from oomcast.frontend.plan.configs import command_for
from oomcast.frontend.plan.facts import failure_facts, job_facts
from oomcast.frontend.plan.fix_search import MAX_FIXES, Attempt, search
from oomcast.frontend.plan.job import Job, Progress
from oomcast.frontend.plan.local_gpus import local_gpus, local_ram
from oomcast.frontend.plan.recipe import Recipe
from oomcast.frontend.plan.settings import no_effect, without_effect
from oomcast.frontend.plan.verdict import Result, judge
from oomcast.frontend.plan.which_gpu import Target
from oomcast.frontend.tune import search as tuning

# Assumed when no GPU is named or found. Its attention kernels are those of most GPUs.
DEFAULT_GPU = "A100 80GB"

Search = Callable[[Job, Result, Attempt], Iterator[Finding]]


@dataclass
class Question:
    """All that the user asked of `plan`. The fields follow the command's options."""

    command: Sequence[str] = ()  # or a notebook, or a framework's YAML file
    recipe: Recipe | None = None  # in place of a command
    requirements: Path | None = None  # a list of the packages to forecast with
    gpu: str | None = None  # or several, with commas between them; the last gets the whole report
    prices: Mapping[GpuSpec, float] = field(default_factory=dict)  # of one GPU for an hour
    memory_limit: int | None = None
    ram: int | None = None
    changes: Changes = field(default_factory=dict)
    guard: bool = False
    fixes: bool = True
    tune: bool = False  # search for the fastest settings, in place of fixes
    max_fixes: int = MAX_FIXES
    most: Sequence[str] = ()  # of max_fit.QUESTIONS
    time_budget: float = Request.time_budget
    every_step: bool = False
    capture: Path | None = None
    show_output: bool = False
    env: dict[str, str] | None = None
    cwd: str | None = None
    language: Language = "en"


class Listener:
    """Is told each part of the answer as soon as it is known. This base class ignores them."""

    def may_install(self, what: Text) -> bool:
        """Called before an environment is built. Returns whether that may go ahead."""
        return True

    def installing(self, line: str) -> None:
        """Called with each line of an installation's progress."""

    def forecasting(self, what: Text) -> Progress | None:
        """Called when a forecast starts. It may return a callback for that forecast's progress."""
        return None

    def verdict(self, result: Result) -> None:
        """Called when the first forecast has ended."""

    def found(self, record: Finding) -> None:
        """Called with each result of the searches."""


def plan(question: Question, listener: Listener | None = None) -> Result:
    """Answer a question. Everything that is found is added to the first forecast's capture."""
    with contextlib.closing(Standby()) as standby:
        return _answer(question, listener or Listener(), standby)


def _answer(question: Question, listener: Listener, standby: Standby) -> Result:
    targets, notes = _gpus(question)
    job = _job(question, targets[0], listener)
    goes_on = question.fixes or question.tune or bool(question.most) or len(targets) > 1
    job = replace(job, standby=standby, leaves_copy=goes_on)
    job, result = _first_forecast(job, question, listener)
    if result.jobs:  # A trial changes each job of the command, and the copy is of one.
        standby.close()
    notes += job.stack.notes if job.stack else []
    whole = result.whole or result.capture

    def keep(*records: object) -> None:
        for capture in {whole, result.capture}:
            capture.add(*records)
        if question.capture is not None:
            writer = Writer(question.capture)
            writer.write(*records)
            writer.close()

    def attempt(changed: Job, what: Text) -> Result:
        return changed.forecast(listener.forecasting(what))

    listed = str(question.requirements) if question.requirements else None
    keep(Asked(job.command, job.recipe, job.changes, listed))
    keep(*notes, *_remarks(job, result), *_host_memory(result, question))
    result = judge(whole)
    if failure := failure_facts(result):
        keep(*(Note("futile", remedy) for remedy in futile_remedies(job_facts(result), failure)))
    listener.verdict(result)
    job = replace(job, versions=result.setup.versions, known_bug=result.crash, leaves_copy=False)
    if not result.jobs and (alike := whole.last(AlikeLayers)):
        job = job.with_request(alike_layers=alike.lists)
    for find in _searches(question, result, targets):
        for record in find(job, result, attempt):
            keep(record)
            listener.found(record)
    return result


def _first_forecast(job: Job, question: Question, listener: Listener) -> tuple[Job, Result]:
    """Forecast the job, and again if it needs a newer Python or torch, or the stand-in for vLLM."""
    if job.standby:
        job.standby.close()
    job = job.with_vllm() if rollouts.asks_for_vllm(job) else job
    progress = listener.forecasting(text("plan.forecasting"))
    result = job.forecast(progress, question.capture, question.show_output)
    if rollouts.missed_vllm(result) and job.with_vllm() != job:
        return _first_forecast(job.with_vllm(), question, listener)
    if refused := (result.whole or result.capture).last(Unsupported):
        raise OomcastError(text("question.unsupported", framework=refused.framework))
    old = (result.whole or result.capture).last(OldStack)
    if old is None or job.stack is not None:
        return job, result
    newer = stack.in_place_of(old.python, listener)
    if newer is None:
        raise InputError(text("stacks.declined"))
    return _first_forecast(replace(job, stack=newer), question, listener)


def _searches(question: Question, result: Result, targets: list[Target]) -> list[Search]:
    if result.verdict == "unknown" or result.fullest is None:
        return []
    sizes: list[Search] = [max_fit.QUESTIONS[what] for what in dict.fromkeys(question.most)]
    fixes = functools.partial(search, wanted=question.max_fixes)
    if question.tune:
        return [tuning.search]
    needs_fixes = result.verdict == "oom" or result.little_margin
    found: list[Search] = [fixes, *sizes] if question.fixes and needs_fixes else sizes
    if len(targets) > 1 or question.prices:
        compare = functools.partial(
            which_gpu.compare,
            targets=targets,
            moved=functools.partial(_moved, question),
            prices=question.prices,
            with_fixes=question.fixes,
        )
        found.append(compare)
    return found


def _gpus(question: Question) -> tuple[list[Target], list[Note]]:
    """Return the GPUs to forecast, the report's own first, and a note if we had to choose that."""
    named, is_open = ([], False) if question.gpu is None else which_gpu.parse_gpus(question.gpu)
    if question.tune and (len(named) > 1 or is_open):
        raise InputError(text("gpus.only_one"))
    first, notes = (named[-1], []) if named else _unnamed_gpu(question.prices)
    targets = [first, *named]
    priced = question.prices.keys() - {target.gpu_spec for target in targets}
    targets += [Target(each, first.gpus) for each in question.prices if each in priced]
    if is_open or (notes and notes[0].kind == "no-card" and question.fixes and not question.most):
        targets += which_gpu.popular_gpus(first.gpus)
    distinct: dict[tuple[GpuSpec, int], Target] = {}
    for target in targets:
        distinct.setdefault((target.gpu_spec, target.gpus or 1), target)
    return list(distinct.values()), notes


def _unnamed_gpu(prices: Mapping[GpuSpec, float]) -> tuple[Target, list[Note]]:
    if gpu_specs := local_gpus():
        smallest = min(gpu_specs, key=lambda gpu_spec: gpu_spec.capacity)
        note = text("plan.card_local", count=len(gpu_specs), card=smallest.name)
        return Target(smallest, len(gpu_specs)), [Note("assumption", note)]
    if prices:  # They say which GPUs are meant.
        return Target(max(prices, key=lambda gpu_spec: gpu_spec.capacity), None), []
    note = text("plan.card_assumed", card=DEFAULT_GPU)
    return Target(find_gpu(DEFAULT_GPU), None), [Note("no-card", note)]


def _moved(question: Question, job: Job, target: Target) -> Job:
    """Return the job as it would be asked for on another GPU."""
    gpu_spec, gpus, _ = target
    limit = question.memory_limit
    limit = limit if limit and limit <= gpu_spec.capacity else None
    job = job.with_request(gpu_spec=gpu_spec, gpus=gpus, memory_limit=limit)
    if question.recipe is None:
        return job
    return replace(job, command=question.recipe.command(gpu_spec, gpus or 1, job.command[0]))


def _job(question: Question, target: Target, listener: Listener) -> Job:
    gpu_spec, gpus, _ = target
    if bool(question.command) == bool(question.recipe):
        raise InputError(text("question.both" if question.command else "question.nothing"))
    if question.memory_limit and question.memory_limit > gpu_spec.capacity:
        sizes = {"limit": question.memory_limit, "capacity": gpu_spec.capacity}
        raise InputError(text("question.limit_over", card=gpu_spec.name, **sizes))
    for what in question.most:
        if what not in max_fit.QUESTIONS:
            known = list(max_fit.QUESTIONS)
            raise InputError(text("question.set_choice", key="--max", value=what, known=known))
    request = Request(
        gpu_spec=gpu_spec,
        gpus=gpus,
        memory_limit=question.memory_limit,
        guard=question.guard,
        time_budget=question.time_budget,
        every_step=question.every_step,
        tries_expandable=question.fixes and not question.every_step,
        language=question.language,
    )
    command, words, listed = list(question.command), None, None
    if framework := unsupported.in_command(command):
        raise OomcastError(text("question.unsupported", framework=framework))
    if is_notebook := names_a_notebook(command):
        notebook.check(command, question.cwd)
    if question.requirements is not None:
        path = Path(question.cwd or ".", question.requirements)
        listed = stack.for_requirements(path, is_notebook, listener)
    if question.recipe is not None:
        command = question.recipe.command(gpu_spec, gpus or 1, "python" if listed else None)
        words = question.recipe.words()
    elif not is_notebook:
        programs = listed.variables["PATH"] if listed else None
        command = rollouts.with_vllm_program(command_for(command, question.cwd, programs), programs)
    return Job(command, request, question.changes, question.env, question.cwd, words, stack=listed)


def _remarks(job: Job, result: Result) -> list[Note]:
    """Return notes that say whether the changes of `--set` took effect."""
    if result.verdict == "unknown" or not job.changes:
        return []
    if missed := without_effect(job, result):
        return [Note("guess", no_effect(key, job.changes[key])) for key in missed]
    pairs = [f"{key}={value}" for key, value in job.changes.items()]
    return [Note("assumption", text("plan.set_applied", changes=pairs))]


def _host_memory(result: Result, question: Question) -> list[Note]:
    """Return a warning for each stage at which a node needs more RAM than it has.

    Without `--ram`, this machine's RAM counts only if its own GPUs are being forecast.
    """
    ram = question.ram or (
        local_ram() if result.gpu_spec and result.gpu_spec.source == "NVML" else None
    )
    if ram is None:
        return []
    ranks = result.setup.ranks_per_node
    return [
        Note("finding", text(f"plan.ram_{when}", needs=size, ram=ram, ranks=ranks))
        for when, size in result.node_ram.items()
        if size > ram
    ]
