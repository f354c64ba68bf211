"""The `oomcast gpus` command, which lists the GPUs in the catalog."""

from __future__ import annotations

from typing import Annotated

import typer

from oomcast.common.catalog.gpus import GPUS, option_name
from oomcast.frontend.cli import options
from oomcast.frontend.plan.local_gpus import parse_gpu
from oomcast.frontend.report.gpus import print_gpus


def command(
    name: Annotated[str | None, typer.Argument(help="Show only this GPU.")] = None,
    json: options.Json = None,
    lang: options.Lang = "",
) -> None:
    """List the GPUs that --gpu knows, with the memory that PyTorch really sees."""
    options.check_outputs(json)
    gpu_specs = [parse_gpu(name)[0]] if name else list(GPUS)
    options.write_json(
        json, {"gpus": [{**vars(each), "option": option_name(each)} for each in gpu_specs]}
    )
    if json != options.STANDARD_OUTPUT:
        print_gpus(gpu_specs, lang)
