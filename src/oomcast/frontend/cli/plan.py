"""The command `oomcast plan`, which forecasts whether a job fits in GPU memory."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated, Any

import typer

from oomcast.common.errors import InputError
from oomcast.common.messages.text import text
from oomcast.frontend.cli import options
from oomcast.frontend.cli.recipe_options import with_recipe
from oomcast.frontend.plan.answer import Question, plan
from oomcast.frontend.plan.recipe import Recipe
from oomcast.frontend.plan.settings import parse_changes
from oomcast.frontend.report.plan_json import to_json
from oomcast.frontend.report.plan_live import Live
from oomcast.frontend.report.sizes import parse_size

MAX_SECONDS = 86_400


def _option(name: str, metavar: str | None, help: str) -> Any:
    return typer.Option(name, metavar=metavar, help=help, show_default=False)


_WORDS = typer.Argument(metavar="[-- COMMAND | FILE.yaml | FILE.ipynb]", show_default=False)
_GPU = _option("--gpu", "[Nx]NAME", "The GPUs: 4090, 8xA100-80GB, 24GB. Default: this machine's.")
_LIMIT = _option("--memory-limit", "SIZE", "The most that PyTorch may reserve on a GPU.")
_RAM = _option("--ram", "SIZE", "Warn when a node needs more RAM than this.")
_PACKAGES = _option(
    "--requirements", "FILE", "Forecast with these packages: `pip freeze`, or such."
)
_SET = _option("--set", "KEY=VALUE", "Forecast with a changed setting: batch_size=2. Repeatable.")
_MAX = _option("--max", "WHAT", "Find the largest `batch` or `length`, or smallest GPU (`card`).")
_GUARD = _option("--guard", None, "Forecast the job as `oomcast run` would run it.")
_NO_FIXES = _option("--no-fixes", None, "Give the verdict, and do not search for fixes.")
_BUDGET = _option("--time-budget", "SECONDS", "Time to spend on a forecast's steps. Default: 120.")
_EVERY = _option("--every-step", None, "Execute every step, and predict none. Much slower.")
_CAPTURE = _option("--capture", "FILE", "Keep the forecast's records, for `oomcast report`.")
_OUTPUT = _option("--show-output", None, "Copy the job's own output to standard error.")
_MODEL = _option("--model", "NAME", "In place of a command: a bundled model, Hub name or folder.")


@with_recipe("--model")
def command(
    words: Annotated[list[str] | None, _WORDS] = None,
    gpu: Annotated[str | None, _GPU] = None,
    memory_limit: Annotated[str | None, _LIMIT] = None,
    ram: Annotated[str | None, _RAM] = None,
    requirements: Annotated[Path | None, _PACKAGES] = None,
    changes: Annotated[list[str] | None, _SET] = None,
    most: Annotated[list[str] | None, _MAX] = None,
    guard: Annotated[bool, _GUARD] = False,
    no_fixes: Annotated[bool, _NO_FIXES] = False,
    time_budget: Annotated[float, _BUDGET] = Question.time_budget,
    every_step: Annotated[bool, _EVERY] = False,
    capture: Annotated[Path | None, _CAPTURE] = None,
    show_output: Annotated[bool, _OUTPUT] = False,
    model: Annotated[str | None, _MODEL] = None,
    *,
    recipe: Recipe,
    json: options.Json = None,
    html: options.Html = None,
    lang: options.Lang = "",
) -> None:
    """Forecast whether a job fits, by running it on a virtual GPU. None of your files change.

    \b
    oomcast plan --gpu 4x4090 -- torchrun --nproc_per_node 4 train.py
    oomcast plan --gpu A100-80GB train.yaml
    oomcast plan --gpu T4 train.ipynb
    oomcast plan --gpu 4090 --model Qwen3-8B --lora 16 --batch 4 --length 2048

    Exit code: 0 it fits, 1 it does not, 2 bad input, 3 unknown.
    """
    if not model and (given := [name for name, value in vars(recipe).items() if value]):
        raise InputError(text("question.needs_model", option=f"--{given[0]}"))
    if not 0 < time_budget <= MAX_SECONDS:
        details = {"value": time_budget, "most": MAX_SECONDS}
        raise InputError(text("question.set_number", key="--time-budget", **details))
    options.check_outputs(
        json, html, capture, inputs=[*(words or ()), *([str(requirements)] if requirements else ())]
    )
    question = Question(
        command=words or (),
        recipe=recipe if model else None,
        requirements=requirements,
        gpu=gpu,
        memory_limit=None if memory_limit is None else parse_size(memory_limit),
        ram=None if ram is None else parse_size(ram),
        changes=parse_changes(changes or ()),
        guard=guard,
        fixes=not no_fixes,
        most=[what for words in most or () for what in words.split(",")],
        time_budget=time_budget,
        every_step=every_step,
        capture=capture,
        show_output=show_output,
        language=options.language(),
    )
    quiet = options.STANDARD_OUTPUT in (json, html)
    with Live(lang, time_budget, quiet=quiet, bar=not show_output) as live:
        result = plan(question, live)
        live.finish(result)
    options.write_json(json, to_json(result, lang))
    options.write_html(html, "plan", result)
    raise typer.Exit(result.exit_code)
