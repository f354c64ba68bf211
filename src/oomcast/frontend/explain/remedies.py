"""Chooses the fixes that `explain` suggests, and writes them as the user wrote their settings."""

from __future__ import annotations

import shlex
from collections.abc import Sequence

from oomcast.common.catalog.frameworks import FRAMEWORKS, Style
from oomcast.common.catalog.settings import Changes
from oomcast.common.messages.text import text
from oomcast.frontend.diagnosis.causes import TRANSIENT, Cause
from oomcast.frontend.explain.answer import SuggestedFix
from oomcast.frontend.explain.job_facts import job_facts
from oomcast.frontend.explain.parse.job import Job
from oomcast.frontend.fixes.facts import JobFacts
from oomcast.frontend.fixes.spec import FixSpec, same_training
from oomcast.frontend.fixes.table import FIXES
from oomcast.frontend.fixes.writing import as_lines, translate

MAX_FIXES = 5
YOUR_COMMAND = "<your command>"
_KINDS_WITHOUT_FIXES = ("kernel_limit", "exception")  # of message: see parse/formats.py
# Reasons that the advice already gives, in the words for a job whose loss was not seen.
_IN_THE_ADVICE = ("fixes.mean_loss", "fixes.fewer_rows")


def fixes_for(
    causes: Sequence[Cause],
    job: Job,
    backend: str | None = "cuda",
    script: str = "",
    kind: str = "",
    paths: Sequence[str] = (),
) -> list[SuggestedFix]:
    """Return the fixes to suggest, with those that leave the training the same first.

    `script` is the user's own file in the traceback, and `paths` are all of its files. `kind` is
    the kind of the failure's message.
    """
    if kind in _KINDS_WITHOUT_FIXES:
        return []
    facts = job_facts(job, paths)
    specs = [spec for spec in FIXES.values() if kind in spec.message_kinds]
    specs = specs or _for_causes(causes, facts)
    if backend not in ("cuda", "hip"):
        specs = [spec for spec in specs if not spec.needs_cuda]
    placeholders = {
        "command": YOUR_COMMAND,
        "model": shlex.quote(setting.value) if (setting := job.get("model")) else "MODEL",
        "backend": (backend or "cuda").upper(),
        "gpus": job.visible if job.visible > 1 else "gpu",
        "script": f"{shlex.quote(script or 'train.py')} <your arguments>",
    }
    fixes = []
    for spec in specs[:MAX_FIXES]:
        changes = spec.changes_for(facts)
        command = [spec.command.format(**placeholders)] if spec.command else []
        same = same_training([spec.impact_on(facts, changes)])
        advice, difference = spec.advice, spec.difference(facts, changes)
        if difference and difference.reason.id not in _IN_THE_ADVICE:
            advice = text("fixes.with_reason", advice=advice, reason=difference.reason)
        fixes.append(SuggestedFix(advice, same, command + _lines(changes, job)))
    return sorted(fixes, key=lambda fix: not fix.same_training)


def _for_causes(causes: Sequence[Cause], facts: JobFacts) -> list[FixSpec]:
    """Return the first cause's fixes, and the best one for each other cause that is likely too."""

    def ids_for(cause: Cause) -> list[str]:
        return [id for id, fix in FIXES.items() if cause.id in fix.causes and not fix.is_on(facts)]

    first, *others = causes
    ids = ids_for(first)
    for cause in others:
        best = ids_for(cause)[:1]
        if first.id == "long-batch" and cause is others[0] and cause.id in TRANSIENT:
            ids = best + ids  # the long batch is too large because of this part
        elif cause.confidence != "low" and first.confidence != "high":
            ids += best
    return [FIXES[id] for id in dict.fromkeys(ids)]


def _lines(changes: Changes, job: Job) -> list[str]:
    """Write the changes in the framework's keys. Those that it has no key for are left out."""
    # Scripts have many names for the length, so it keeps the one that the log shows.
    length = job.get("max_length") or job.get("input_length")
    if length and changes.keys() == {"max_length"}:
        return as_lines({length.key: changes["max_length"]}, _style(job))
    keys, _ = translate(changes, job.framework, job.settings)
    return as_lines(keys, _style(job))


def _style(job: Job) -> Style:
    """Return how the user wrote their own settings, or else how the framework's users do."""
    seen = job.get("batch_size") or job.get("max_length") or job.get("method")
    if seen is None:
        return FRAMEWORKS[job.framework].style
    if seen.flag:
        return "flags"
    return "python" if f"{seen.key}=" in seen.line.text else "yaml"
