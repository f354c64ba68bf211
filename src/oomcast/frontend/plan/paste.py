"""Writes a fix for the user to paste: as keys, lines of Python, or a whole new command."""

from __future__ import annotations

import json
import shlex

from oomcast.common.capture.memory import Leak
from oomcast.common.catalog.deepspeed import deepspeed_config, zero_section
from oomcast.common.catalog.frameworks import FRAMEWORKS, FrameworkSpec, Style
from oomcast.common.catalog.gpus import option_name
from oomcast.common.catalog.settings import OPTIMIZER_CLASSES, SETTINGS, Changes, Keys
from oomcast.frontend.fixes.writing import as_flags, as_lines, translate
from oomcast.frontend.launch.standby import ALLOCATOR_VARIABLE
from oomcast.frontend.plan import notebook
from oomcast.frontend.plan.configs import on_command_line
from oomcast.frontend.plan.job import Job
from oomcast.frontend.plan.verdict import Result
from oomcast.frontend.report.sizes import exact_size

_DEEPSPEED = ("zero", "offload")
_TRAINER_FLAGS = ("--output_dir", "--per_device_train_batch_size")
_FOUR_BITS = 'load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True'


def _keys(job: Job, result: Result, changes: Changes) -> tuple[Keys, Changes]:
    """Return the changes in the job's own keys, and those that need an edit somewhere else."""
    if job.framework is None and result.setup.framework != "plain":
        return translate(changes, _of_script(result).name)
    return job.split(changes)


def _of_script(result: Result) -> FrameworkSpec:
    """Return the framework in whose terms to edit a script that turned out to use a Trainer."""
    found = FRAMEWORKS.get(result.setup.framework)
    return found if found and found.style == "python" else FRAMEWORKS["trainer"]


def _style(job: Job, result: Result) -> Style:
    """Return how the job takes its settings: from a file, from flags, or only in its code."""
    if job.config is not None:
        return "yaml"
    if job.framework is not None:
        return job.flag_style
    has_flags = any(word.startswith(_TRAINER_FLAGS) for word in job.command)
    return "flags" if has_flags and result.setup.takes_flags is not False else "python"


def paste(job: Job, result: Result, changes: Changes) -> list[str]:
    """Return the lines that the user pastes to make these changes to the job."""
    changes = job.changes | changes  # what --set changed was part of the forecast
    keys, rest = _keys(job, result, changes)
    style, lines = _style(job, result), []
    if rest.keys() & set(_DEEPSPEED):
        stage, offload = rest.pop("zero", None), rest.pop("offload", None)
        if result.setup.parallelism.startswith("zero"):
            lines.append(f'"zero_optimization": {json.dumps(zero_section(stage, offload))}')
        else:
            config = json.dumps(deepspeed_config(stage, offload))
            write = f"echo {shlex.quote(config)} > ds_zero.json"
            lines.append(f"!{write}" if job.is_notebook else write)
            keys["deepspeed"] = "ds_zero.json"
    if style == "yaml" and (given := on_command_line(job.command, keys)):
        # In the file they would do nothing, since the command line wins.
        lines += as_lines({key: keys[key] for key in keys if key not in given}, style)
        lines.append(shlex.join(word for words in given.values() for word in words))
    elif keys:
        found = as_lines(keys, style)
        algorithm = result.setup.algorithm
        call = f"{algorithm}Config" if algorithm else _of_script(result).arguments_class
        lines += [f"{call}(..., {found[0]})"] if style == "python" else found
    lines += [_code(result, name, value) for name, value in rest.items()]
    if job.is_notebook:
        return lines + _in_a_notebook(job, changes)
    lines += [
        f"export {name}={shlex.quote(value)}" for name, value in job.variables(changes).items()
    ]
    if job.recipe is not None and "gpus" in changes:
        lines.append(shlex.join(_gpu_option(job, changes)))
    elif job.relaunched(changes) != job.command or changes.get("guard"):
        lines.append(shlex.join(_launch(job, changes)))
    return lines


def _in_a_notebook(job: Job, changes: Changes) -> list[str]:
    """Return the lines that do in a notebook what variables and `oomcast run` do for a command."""
    variables = job.variables(changes)
    if changes.get("guard"):  # `oomcast run` turns these on, and the callback comes too late to.
        variables.setdefault(ALLOCATOR_VARIABLE, "expandable_segments:True")
    lines = [
        f"import os; os.environ[{name!r}] = {value!r}  # before torch is imported"
        for name, value in variables.items()
    ]
    return [*lines, notebook.ADD_GUARD] if changes.get("guard") else lines


def _code(result: Result, name: str, value: object) -> str:
    """Return the line of Python that does in a script what agent/overrides did from outside."""
    leak = result.capture.last(Leak)
    half = "bfloat16" if result.gpu_spec and result.gpu_spec.capability >= (8, 0) else "float16"
    old = result.setup.versions.get("transformers", "").startswith("4.")
    bits = f"{_FOUR_BITS}, bnb_4bit_compute_dtype=torch.{half}"
    template = SETTINGS[name].code if name in SETTINGS else "{name}={value!r}"
    template = _of_script(result).code.get(name, template)
    return template.format(
        name=name,
        value=value,
        dtype_key="torch_dtype" if old else "dtype",
        bits=bits if value == "4bit" else "load_in_8bit=True",
        optimizer=OPTIMIZER_CLASSES.get(str(value), value),
        site=f"  # {leak.tensor.site}" if leak and leak.tensor and leak.tensor.site else "",
    )


def _launch(job: Job, changes: Changes) -> list[str]:
    return [*(["oomcast", "run", "--"] if changes.get("guard") else []), *job.relaunched(changes)]


def _gpu_option(job: Job, changes: Changes) -> list[str]:
    assert job.request.gpu_spec is not None
    return ["--gpu", option_name(job.request.gpu_spec, changes.get("gpus", job.request.gpus))]


def mended_command(job: Job, result: Result, changes: Changes) -> list[str] | None:
    """Return the job's command with these changes, or None if a file has to be edited."""
    changes = job.changes | changes
    keys, rest = _keys(job, result, changes)
    style = _style(job, result)
    if rest or job.is_notebook or (keys and style in ("yaml", "python")):
        return None
    before = [f"{name}={value}" for name, value in job.variables(changes).items()]
    flags = as_flags(keys, style)
    if job.recipe is not None:
        limit = job.request.memory_limit
        limited = ["--memory-limit", exact_size(limit)] if limit else []
        return [
            *before,
            "oomcast",
            "plan",
            *_gpu_option(job, changes),
            *limited,
            *(["--requirements", listed] if (listed := result.asked.requirements) else []),
            *_merged(job.recipe, flags),
        ]
    return [*before, *_merged(_launch(job, changes), flags)]


def _merged(words: list[str], flags: list[str]) -> list[str]:
    """Return the command with these flags, and without the earlier values that they replace."""
    names = {flag.replace("--no-", "--") for flag in flags if flag.startswith("--")}
    kept, dropping = [], False
    for word in words:
        if word.startswith("-"):
            dropping = word.partition("=")[0].replace("--no-", "--") in names
            if dropping:
                dropping = "=" not in word
                continue
        elif dropping:
            dropping = False
            continue
        kept.append(word)
    return kept + flags
