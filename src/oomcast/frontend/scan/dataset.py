"""Carries out one scan: reads the file, measures its rows, and puts the result together."""

from __future__ import annotations

import dataclasses
import os
import tempfile
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

from oomcast.common.catalog.models import find_model
from oomcast.common.errors import InputError
from oomcast.common.messages.text import Text, text
from oomcast.common.terms import Language
from oomcast.frontend.plan.answer import Listener, Question
from oomcast.frontend.plan.local_gpus import parse_gpu
from oomcast.frontend.plan.recipe import Recipe
from oomcast.frontend.scan import child, files, lengths
from oomcast.frontend.scan.fit import fit
from oomcast.frontend.scan.records import Reader
from oomcast.frontend.scan.result import Copy, Scan
from oomcast.frontend.scan.samples import Layouts
from oomcast.frontend.scan.tally import Tally, batches
from oomcast.recipes.scan.protocol import Settings

BATCH_SIZES = (2, 4, 8, 16, 32, 64)
MAX_LONGEST = 10  # rows that the result names as the longest


@dataclass
class Options:
    """The options of `oomcast scan`."""

    cutoff: int | None = None
    gpu: str | None = None
    recipe: Recipe | None = None  # how the model would be trained on `gpu`
    output: str | Path | None = None  # for the filtered copy
    columns: Mapping[str, str] = field(default_factory=dict)  # field: the file's name for it
    encoding: str | None = None
    media_dir: str | Path | None = None
    max_pixels: int | None = None
    fps: float | None = None
    trust_remote_code: bool = False
    python: str | None = None  # the interpreter that has transformers
    language: Language = "en"  # for the forecasts that `gpu` takes


def scan(
    data: str | Path,
    model: str,
    options: Options | None = None,
    on_rows: Callable[[int], None] | None = None,
    listener: Listener | None = None,
) -> Scan:
    """Scan a data file with the tokenizer of `model`.

    `on_rows` is told how many rows are done, and `listener` follows the forecasts that `gpu` needs.
    """
    options, path = options or Options(), Path(data)
    _check(model, options)
    layouts = Layouts(options.columns)
    reader, encoding = files.open_data(path, options.encoding, layouts.knows)
    with tempfile.TemporaryFile() as spool:
        tally = Tally(spool, options.cutoff)
        settings = _settings(path, model, options)
        # The child is ended first, which frees the thread that waits for it.
        with ThreadPoolExecutor(1) as worker, child.start(settings, options.python) as measure:
            tally.take(batches(reader.records(), layouts), measure, worker, on_rows)
        if layouts.missing and layouts.ignored:
            names = {"name": next(iter(layouts.missing.values())), "others": _ignored(layouts)}
            raise InputError(text("scan.no_such_column", **names))
        if not tally.lengths.counts:
            raise InputError(_nothing_measured(path, tally))
        result = _result(path, model, reader, encoding, layouts, tally, options)
        if options.gpu is not None:
            recipe = _recipe(model, options)
            _adapt_recipe(result, recipe)
            question = Question(recipe=recipe, gpu=options.gpu, language=options.language)
            result.fit = fit(question, tally.lengths, result.lengths, listener or Listener())
        if options.output is not None:
            result.copy = _copy(result, reader, tally, Path(options.output))
    return result


def _check(model: str, options: Options) -> None:
    """Refuse bad options now, and not after the whole file has been read."""
    numbers = {"--cutoff": options.cutoff, "--max-pixels": options.max_pixels, "--fps": options.fps}
    for option, value in numbers.items():
        if value is not None and not 0 < value < 2**31:
            raise InputError(text("scan.not_positive", option=option, value=value))
    if not model or (model.startswith(("/", ".", "~")) and not os.path.isdir(model)):
        raise InputError(text("scan.no_folder", path=model))
    if options.media_dir is not None and not os.path.isdir(options.media_dir):
        raise InputError(text("scan.no_folder", path=str(options.media_dir)))
    if options.gpu is not None:
        gpu_spec, count = parse_gpu(options.gpu)
        _recipe(model, options).command(gpu_spec, count or 1)
    if options.output is not None:
        files.check_new(Path(options.output))


def _recipe(model: str, options: Options) -> Recipe:
    return dataclasses.replace(options.recipe or Recipe(model), model=model)


def _settings(path: Path, model: str, options: Options) -> Settings:
    folders: Sequence[str | Path] = [options.media_dir] if options.media_dir else [path.parent, "."]
    return Settings(
        hub_name(model),
        options.trust_remote_code,
        options.cutoff,
        [str(folder) for folder in folders],
        options.max_pixels,
        options.fps,
    )


def hub_name(model: str) -> str:
    """Add the publisher to a known model's short name.

    The name is not changed otherwise, since models of one shape differ in their chat template.
    """
    known = None if "/" in model or os.path.isdir(model) else find_model(model, exact=True)
    if known is None or not model.lower().startswith(known.short_name.lower()):
        return model
    return known.name + model[len(known.short_name) :]


def _nothing_measured(path: Path, tally: Tally) -> Text:
    if not tally.broken:
        return text("scan.empty", path=str(path))
    first = tally.broken[0]
    return text("scan.all_broken", path=str(path), place=first.place, reason=first.reason)


def _ignored(layouts: Layouts) -> list[str]:
    return [name[:40] for name in list(layouts.ignored)[:12]]


def _result(
    path: Path,
    model: str,
    reader: Reader,
    encoding: str | None,
    layouts: Layouts,
    tally: Tally,
    options: Options,
) -> Scan:
    counts, cutoff = tally.lengths.counts, options.cutoff
    layout = layouts.seen.most_common(1)[0][0]
    batch = options.recipe.batch if options.recipe else None
    sizes = sorted({*BATCH_SIZES, batch or BATCH_SIZES[0]})
    assumptions = list(tally.assumptions)
    if "preference" in layouts.seen:
        assumptions.append(text("scan.pairs"))
    if encoding and not (options.encoding or encoding.startswith("utf")):
        assumptions.append(text("scan.guessed_encoding", encoding=encoding))
    if layouts.ignored:
        assumptions.append(text("scan.ignored", columns=_ignored(layouts)))
    return Scan(
        str(path),
        model,
        reader.format,
        encoding,
        layout,
        rows=counts.total(),
        lengths=lengths.summary(counts),
        histogram=lengths.histogram(counts),
        longest=tally.lengths.above(-1).rows[:MAX_LONGEST],
        outliers=tally.lengths.above(lengths.outlier_fence(counts)),
        padding=[lengths.padding(counts, size, cutoff) for size in sizes],
        media_tokens=tally.media_tokens,
        broken_count=tally.broken_count,
        broken=tally.broken,
        over_cutoff=tally.lengths.above(cutoff) if cutoff else None,
        regrown=tally.regrown.above(cutoff) if cutoff else None,
        assumptions=assumptions,
    )


def _adapt_recipe(result: Scan, recipe: Recipe) -> None:
    """Make the recipe suit this data, and note what its forecast has to assume."""
    if result.layout == "preference":
        recipe.batch = 2 * (recipe.batch or 1)
        result.assumptions.append(text("scan.fit_pairs"))
    if result.media_tokens:
        result.assumptions.append(text("scan.fit_media"))


def _copy(result: Scan, reader: Reader, tally: Tally, target: Path) -> Copy | None:
    """Write the file without its broken and overlong rows.

    Nothing is written if it is unknown which rows fit, or if none would be left.
    """
    if result.fit and result.fit.too_long is None:
        result.assumptions.append(text("scan.no_copy"))
        return None
    asked = (result.over_cutoff, result.fit and result.fit.too_long)
    limit = min((rows.above for rows in asked if rows), default=result.outliers.above)
    kept = result.rows - tally.lengths.above(limit).count
    if not kept:
        result.assumptions.append(text("scan.no_copy"))
        return None
    files.write_copy(reader, tally.within(limit), target)
    longest = max(length for length in tally.lengths.counts if length <= limit)
    return Copy(str(target), kept, tally.rows - kept, longest)
