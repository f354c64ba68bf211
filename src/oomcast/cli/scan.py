"""`oomcast scan`."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Annotated, Any

import typer

from oomcast.advice.recipe import Recipe
from oomcast.catalog.text import Text, text
from oomcast.cli import options
from oomcast.errors import InputError
from oomcast.report.plan_live import Live
from oomcast.report.scan import show, to_json
from oomcast.report.terminal import console
from oomcast.scan.dataset import Options, scan


def _option(metavar: str, help: str, *names: str) -> Any:
    return typer.Option(*names, metavar=metavar, help=help, show_default=False)


Word, Number, Switch = str | None, int | None, bool | None


def command(
    data: Annotated[Path, typer.Argument(metavar="DATA", help="JSON, JSON Lines, CSV, Parquet or text.", readable=False)],
    model: Annotated[str, _option("NAME", "Whose tokenizer: a Hub name or a folder.", "--model")],
    cutoff: Annotated[Number, _option("N", "The length at which training cuts rows.", "--cutoff", "--max-length")] = None,
    output: Annotated[Path | None, _option("FILE", "Write a new file without the broken and overlong rows.", "--output", "-o")] = None,
    gpu: Annotated[Word, _option("[Nx]NAME", "Find the rows that will not fit on this card.", "--gpu")] = None,
    batch: Annotated[Number, _option("N", "Rows on each card. Default: 1.", "--batch")] = None,
    lora: Annotated[Number, _option("RANK", "With --gpu. Default: full tuning.", "--lora")] = None,
    quantize: Annotated[Word, _option("4bit|8bit", "With --gpu and --lora.", "--quantize")] = None,
    precision: Annotated[Word, _option("bf16|fp16|fp32", "With --gpu. Default: bf16 if the card has it.", "--precision")] = None,
    optimizer: Annotated[Word, _option("NAME", "With --gpu: as Trainer's `optim`.", "--optimizer")] = None,
    attention: Annotated[Word, _option("NAME", "With --gpu: sdpa, eager or flash_attention_2.", "--attention")] = None,
    checkpointing: Annotated[Switch, typer.Option(help="With --gpu: gradient checkpointing.", show_default=False)] = None,
    liger: Annotated[Switch, typer.Option(help="With --gpu: Liger's fused kernels and loss.", show_default=False)] = None,
    parallel: Annotated[Word, _option("KIND", "With --gpu: ddp, fsdp, zero1, zero2 or zero3.", "--parallel")] = None,
    column: Annotated[list[str] | None, _option("FIELD=NAME", "Your name for a column, as in output=reply. Repeatable.", "--column")] = None,
    encoding: Annotated[Word, _option("NAME", "Default: detected.", "--encoding")] = None,
    media_dir: Annotated[Path | None, _option("FOLDER", "Where image and video paths start. Default: beside DATA, then here.", "--media-dir")] = None,
    max_pixels: Annotated[Number, _option("N", "Your framework shrinks images and frames to this area first.", "--max-pixels")] = None,
    fps: Annotated[float | None, _option("N", "Frames taken from a second of video. Default: the processor's rule.", "--fps")] = None,
    trust_remote_code: Annotated[bool, typer.Option("--trust-remote-code", help="Run the model's own tokenizer code.")] = False,
    python: Annotated[Word, _option("PATH", "The interpreter whose transformers to use.", "--python")] = None,
    json: options.Json = None,
    lang: options.Lang = "",
) -> None:  # fmt: skip
    """Which samples are dangerous? Measures every row in tokens, as the model will see it.

    \b
    oomcast scan train.json --model Qwen/Qwen3-8B
    oomcast scan train.json --model Qwen/Qwen3-8B --cutoff 2048 --output short.json
    oomcast scan train.json --model Qwen/Qwen3-8B --gpu 4090 --lora 16 --checkpointing

    Exit code: 0 done, 1 some rows do not fit, 2 bad input or broken rows, 3 unknown.
    """
    recipe = Recipe(
        model, batch, lora=lora, quantize=quantize, precision=precision, optimizer=optimizer,
        attention=attention, checkpointing=checkpointing, liger=liger, parallel=parallel,
    )  # fmt: skip
    given = [word for word in recipe.words()[2:] if word.startswith("--") and word != "--batch"]
    if given and gpu is None:
        raise InputError(text("scan.needs_gpu", option=given[0]))
    options.check_outputs(json, output, inputs=[data])
    wishes = Options(
        cutoff, gpu, recipe, output, _columns(column or []), encoding, media_dir, max_pixels, fps,
        trust_remote_code, python,
    )  # fmt: skip
    with _Progress(lang, quiet=True) as live, live.counting() as on_rows:
        result = scan(data, model, wishes, on_rows, live)
    if json != options.STANDARD_OUTPUT:
        show(result, lang)
    options.write_json(json, to_json(result, lang))
    raise typer.Exit(result.exit_code)


def _columns(pairs: list[str]) -> dict[str, str]:
    for pair in pairs:
        if not all(pair.partition("=")):
            raise InputError(text("scan.bad_column", value=pair))
    return dict(pair.split("=", 1) for pair in pairs)


class _Progress(Live):
    """A count of rows, which gives way to the bars of the forecasts."""

    @contextlib.contextmanager
    def counting(self) -> Iterator[Callable[[int], None]]:
        def say(rows: int) -> str:
            return text("scan.progress", rows=rows).render(self._language)

        with console(stderr=True).status(say(0), refresh_per_second=4) as self._status:
            yield lambda rows: self._status.update(say(rows))

    def forecasting(self, what: Text) -> Any:
        self._status.stop()
        return super().forecasting(what)
