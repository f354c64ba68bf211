"""The `oomcast scan` command, which measures a dataset in tokens."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Annotated

import typer

from oomcast.common.capture.request import Request
from oomcast.common.errors import InputError
from oomcast.common.messages.text import Text, text
from oomcast.frontend.cli import options
from oomcast.frontend.cli.options import option
from oomcast.frontend.cli.recipe_options import with_recipe
from oomcast.frontend.plan.job import Progress
from oomcast.frontend.plan.recipe import Recipe
from oomcast.frontend.report.plan_live import Live
from oomcast.frontend.report.scan import show, to_json
from oomcast.frontend.report.terminal import console
from oomcast.frontend.scan.dataset import Options, scan

_DATA = typer.Argument(metavar="DATA", help="JSON(L), CSV, xlsx, Parquet or text.", readable=False)
_MODEL = option("--model", "NAME", "The model whose tokenizer to use: a Hub name or a folder.")
_CUTOFF = option("--cutoff --max-length", "N", "The length at which training cuts rows.")
_OUTPUT = option("--output -o", "FILE", "Write a new file without the broken and overlong rows.")
_GPU = option("--gpu", "[Nx]NAME", "Find the rows that will not fit on this GPU.")
_COLUMN = option(
    "--column", "FIELD=NAME", "Your column for a field: output=reply.text. Repeatable."
)
_ALL_TEXT = option("--all-text", None, "Also count text that the layout or template leaves out.")
_SHEET = option("--sheet", "NAME", "The sheet of an Excel file to read.")
_ENCODING = option("--encoding", "NAME", "The data file's text encoding. Default: detected.")
_MEDIA = option("--media-dir", "FOLDER", "Root of media paths. Default: DATA's folder, then ./")
_PIXELS = option("--max-pixels", "N", "Shrink images to this area, as your framework does.")
_FPS = option("--fps", "N", "Frames taken from a second of video. Default: the processor's rule.")
_TRUST = option("--trust-remote-code", None, "Run the model's own tokenizer code.")
_PYTHON = option("--python", "PATH", "The interpreter whose transformers to use.")


@with_recipe(
    "--gpu", without=("accumulation", "length", "dtype", "offload", "padded"), always=("batch",)
)
def command(
    data: Annotated[Path, _DATA],
    model: Annotated[str, _MODEL],
    cutoff: Annotated[int | None, _CUTOFF] = None,
    output: Annotated[Path | None, _OUTPUT] = None,
    gpu: Annotated[str | None, _GPU] = None,
    *,
    recipe: Recipe,
    column: Annotated[list[str] | None, _COLUMN] = None,
    all_text: Annotated[bool, _ALL_TEXT] = False,
    sheet: Annotated[str | None, _SHEET] = None,
    encoding: Annotated[str | None, _ENCODING] = None,
    media_dir: Annotated[Path | None, _MEDIA] = None,
    max_pixels: Annotated[int | None, _PIXELS] = None,
    fps: Annotated[float | None, _FPS] = None,
    trust_remote_code: Annotated[bool, _TRUST] = False,
    python: Annotated[str | None, _PYTHON] = None,
    json: options.Json = None,
    html: options.Html = None,
    lang: options.Lang = "",
) -> None:
    """Find the rows of a dataset that are too long, by measuring each in the model's tokens.

    \b
    oomcast scan train.json --model Qwen/Qwen3-8B
    oomcast scan train.json --model Qwen/Qwen3-8B --cutoff 2048 --output short.json
    oomcast scan train.json --model Qwen/Qwen3-8B --gpu 4090 --lora 16 --checkpointing

    Exit code: 0 done, 1 some rows do not fit, 2 bad input or broken rows, 3 unknown.
    """
    given = [word for word in recipe.words()[2:] if word.startswith("--") and word != "--batch"]
    if given and gpu is None:
        raise InputError(text("scan.needs_gpu", option=given[0]))
    options.check_outputs(json, html, output, inputs=[data])
    scan_options = Options(
        cutoff=cutoff,
        gpu=gpu,
        recipe=recipe,
        output=output,
        columns=_columns(column or []),
        all_text=all_text,
        sheet=sheet,
        encoding=encoding,
        media_dir=media_dir,
        max_pixels=max_pixels,
        fps=fps,
        trust_remote_code=trust_remote_code,
        python=python,
        language=options.language(),
    )
    live = _Progress(lang, Request.time_budget, quiet=True)
    with live, live.counting() as on_rows:
        result = scan(data, model, scan_options, on_rows, live)
    if options.STANDARD_OUTPUT not in (json, html):
        show(result, lang)
    options.write_json(json, to_json(result, lang))
    options.write_html(html, "scan", result)
    raise typer.Exit(result.exit_code)


def _columns(pairs: list[str]) -> dict[str, list[str]]:
    columns: dict[str, list[str]] = {}
    for pair in pairs:
        field, _, name = pair.partition("=")
        if not (field and name):
            raise InputError(text("scan.bad_column", value=pair))
        columns.setdefault(field, []).append(name)
    return columns


class _Progress(Live):
    """Shows a count of the rows read so far, and then the progress bars of any forecasts."""

    @contextlib.contextmanager
    def counting(self) -> Iterator[Callable[[int], None]]:
        def say(rows: int) -> str:
            return text("scan.progress", rows=rows).render(self._language)

        with console(stderr=True).status(say(0), refresh_per_second=4) as self._status:
            yield lambda rows: self._status.update(say(rows))

    def forecasting(self, what: Text) -> Progress | None:
        self._status.stop()
        return super().forecasting(what)
