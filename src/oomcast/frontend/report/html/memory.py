"""Draws a capture: the run's steps, one step's timeline, the batches' lengths and the GPUs."""

from __future__ import annotations

import itertools
import math
from collections import Counter
from collections.abc import Iterator, Sequence

from oomcast.common.capture.memory import Failure, Step, TensorInfo, Timeline, Usage
from oomcast.common.messages.text import Text, format_size, text
from oomcast.common.terms import KINDS
from oomcast.frontend.plan.verdict import Result
from oomcast.frontend.report import plan_sentences
from oomcast.frontend.report.html.charts import HALF, WIDE, Chart, Points, Words
from oomcast.frontend.report.html.page import Panel, Part, Stack

MAX_POINTS = 500  # in one chart
MAX_GPUS = 16
MAX_ROWS = 8
BINS = 24


def pictures(result: Result) -> list[Panel]:
    """Draw the charts for the GPU that failed, or else for the fullest one."""
    failure, fullest = result.failure, result.fullest
    gpu = failure.gpu if failure else fullest.gpu if fullest else 0
    usage = result.capture.usage_of(gpu)
    limit = usage.limit if usage else 0
    by_number = {step.step: step for step in result.capture.all(Step) if step.gpu == gpu}
    if failure and _in_step(failure):  # a real run never finishes the step that fails
        at, number = failure.moment, failure.steps_done + 1
        peak = at.allocated + failure.requested
        kept = by_number[number - 1].allocated if number - 1 in by_number else 0
        by_number.setdefault(
            number, Step(number, peak, at.reserved, kept, 0, at.batch, gpu, fails=True)
        )
    steps = [by_number[number] for number in sorted(by_number)]
    timelines = [line for line in result.capture.all(Timeline) if line.gpu == gpu and line.phases]
    lengths = _lengths(steps, HALF if timelines else WIDE)
    halves = [
        _timeline(line, limit, HALF if lengths else WIDE) for line in timelines[-1:]
    ] + lengths
    return [*_steps(steps, limit, failure), *halves, _gpus(result)]


def _in_step(failure: Failure) -> bool:
    return failure.moment.phase not in ("setup", "evaluation", "checkpoint")


def _steps(steps: Sequence[Step], limit: int, failure: Failure | None) -> list[Panel]:
    if not steps:
        return []
    failed = None
    if failure:
        failed = max(failure.steps_done + (1 if _in_step(failure) else 0), steps[0].step)
    size = math.ceil(len(steps) / MAX_POINTS)
    groups = [steps[start : start + size] for start in range(0, len(steps), size)]
    # A group is drawn as its worst step, so that no peak is averaged away.
    shown = [max(group, key=lambda s: (s.step == failed, s.peak_allocated)) for group in groups]
    reserved = [min(max(s.peak_reserved for s in group), limit or math.inf) for group in groups]
    highest = max(limit, *reserved, *(step.peak_allocated for step in steps))
    chart = Chart(steps[0].step - 0.5, steps[-1].step + 0.5, highest)

    def spans(values: Sequence[float]) -> Points:
        edges = [*(group[0].step - 0.5 for group in groups), chart.last]
        return [(edges[at + side], value) for at, value in enumerate(values) for side in (0, 1)]

    peaks = [max(step.peak_allocated for step in group) for group in groups]
    chart.area("reserved", text("html.reserved"), spans(reserved))
    chart.area("peak", text("html.peak"), spans(peaks))
    if limit and max(peaks) > limit:
        over = spans([max(peak, limit) for peak in peaks])
        chart.area("over", text("html.over"), over, spans([limit] * len(peaks)))
    chart.area("kept", text("html.kept"), spans([step.allocated for step in shown]))
    for step in shown:
        chart.tip(step.step, step.peak_allocated, list(_step_tip(step, step.step == failed)))
        if step.step == failed:
            chart.mark(step.step, step.peak_allocated, text("html.fails_here", step=step.step))
    _frame(chart, limit)
    chart.count_along()
    caption = text("html.grouped", count=size) if size > 1 else text("html.hover")
    return [Panel("steps", text("html.steps", gpu=steps[0].gpu), caption, chart)]


def _frame(chart: Chart, limit: int) -> None:
    chart.bytes_up()
    if limit:
        chart.limit(limit, text("html.limit", size=limit))


def _step_tip(step: Step, fails: bool) -> Iterator[Text]:
    yield text("html.tip_failing" if fails else "html.tip_step", step=step.step)
    yield text("html.tip_sizes", peak=step.peak_allocated, reserved=step.peak_reserved)
    if batch := step.batch:
        names = {tuple(shape): name for name, shape in reversed(batch.shapes.items())}
        for name in [name for name in batch.shapes if name in names.values()][:3]:
            shape = batch.shapes[name]
            yield text("html.tip_shape", name=name, shape=plan_sentences.size_of(shape))
        if batch.rows:
            more = ["…"] if len(batch.rows) > MAX_ROWS else []
            yield text("html.tip_rows", rows=[*batch.rows[:MAX_ROWS], *more])


def _timeline(timeline: Timeline, limit: int, width: int) -> Panel:
    count = min(len(timeline.phases), *map(len, timeline.series.values()), 10**9)
    series = {kind: timeline.series[kind] for kind in KINDS if any(timeline.series.get(kind, ()))}
    totals = [sum(sizes[at] for sizes in series.values()) for at in range(count)]
    size = math.ceil(count / MAX_POINTS) or 1
    places = [
        max(range(start, min(start + size, count)), key=totals.__getitem__)
        for start in range(0, count, size)
    ]
    chart = Chart(0, count - 1, max([limit, *totals]), width)
    base: Points = [(at, 0) for at in places]
    for kind, sizes in series.items() if places else ():
        top = [(at, below + sizes[at]) for at, (_, below) in zip(places, base, strict=True)]
        visible = max(sizes) > chart.highest / 500
        chart.area(kind, text(f"plan.kind_{kind}") if visible else "", top, base)
        base = top
    for at in places:
        parts = [_sized(kind, sizes[at]) for kind, sizes in reversed(series.items()) if sizes[at]]
        whole = text("html.part", part=text(f"plan.phase_{timeline.phases[at]}"), size=totals[at])
        chart.tip(at, totals[at], [whole, *parts])
    for phase, run in itertools.groupby(range(count), timeline.phases.__getitem__):
        span = list(run)
        if len(span) > count / 10:
            chart.x_ticks.append((chart.x(span[len(span) // 2]), text(f"plan.phase_{phase}")))
    _frame(chart, limit)
    heading = text("html.timeline" if timeline.step else "html.timeline_setup", step=timeline.step)
    return Panel("timeline", heading, chart=chart, half=width == HALF)


def _sized(kind: str, size: int) -> Text:
    return text("html.part", part=text(f"plan.kind_{kind}"), size=size)


def _lengths(steps: Sequence[Step], room: int) -> list[Panel]:
    lengths = [(s.batch.length, s.fails) for s in steps if s.batch and s.batch.length]
    if len({length for length, _ in lengths}) < 2:
        return []
    width = 2 ** math.ceil(math.log2(max(max(lengths)[0] / BINS, 1)))
    counts = Counter((length - 1) // width for length, _ in lengths)
    failing = {(length - 1) // width for length, fails in lengths if fails}
    bins = [
        (at * width + 1, (at + 1) * width, counts[at], at in failing)
        for at in range(max(counts) + 1)
    ]
    chart = histogram(bins, "html.tip_steps", room)
    return [Panel("lengths", text("html.batch_lengths"), chart=chart, half=room == HALF)]


def histogram(bins: Sequence[tuple[int, int, int, bool]], counted: str, width: int) -> Chart:
    """Draw a histogram of lengths. `counted` is the id of the message for a bin's count.

    Each bin is its least and greatest length, its count, and whether it is dangerous.
    """
    chart = Chart(0, len(bins), max(count for _, _, count, _ in bins), width)
    every = math.ceil(len(bins) / (width // 70))
    for place, (low, high, count, dangerous) in enumerate(bins):
        chart.column("over" if dangerous else "peak", place, count)
        lines = [text("html.tip_tokens", low=low, high=high), text(counted, count=count)]
        chart.tip(place + 0.5, count, lines)
        if (len(bins) - 1 - place) % every == 0:
            chart.x_ticks.append((chart.x(place + 0.5), f"≤{high:,}"))
    chart.legend = [("peak", text("html.length_axis"))]
    if any(dangerous for *_, dangerous in bins):
        chart.legend.append(("over", text("html.dangerous")))
    chart.count_up()
    return chart


def _gpus(result: Result) -> Panel:
    usages = [usage for usage in result.usages if usage.needed_allocated][:MAX_GPUS]
    stacks = [
        Stack(f"GPU {usage.gpu}", _parts(usage, result), usage.limit + result.overhead)
        for usage in usages
    ]
    alike = len(result.usages) == 1 and result.setup.world_size > 1
    caption = text("html.ranks_alike", count=result.gpus) if alike else ""
    return Panel("cards", text("html.cards"), caption, stacks=stacks)


def _parts(usage: Usage, result: Result) -> list[Part]:
    cached = max(usage.peak_reserved - usage.needed_allocated, 0)
    sizes = plan_sentences.breakdown(usage, result) or {
        "cached": cached,
        "overhead": result.overhead,
    }
    kinds = [kind for kind in (*KINDS, "cached", "overhead") if sizes.get(kind)]
    parts = [Part(kind, text(f"plan.kind_{kind}"), sizes[kind]) for kind in kinds]
    if not sizes.keys() & KINDS:  # a real run does not record whose tensors they are
        parts.insert(0, Part("peak", text("html.peak"), usage.needed_allocated))
    return parts


def largest_tensors(result: Result) -> Panel:
    peak = result.fullest.peak if result.fullest else None
    tensors = sorted(peak.tensors if peak else (), key=lambda t: -t.size * t.count)[:MAX_ROWS]
    rows = [_tensor_row(tensor) for tensor in tensors]
    heading = [text(f"html.column_{name}") for name in ("size", "tensors", "kind", "site")]
    return Panel("tensors", text("html.largest"), table=[heading, *rows] if rows else ())


def _tensor_row(tensor: TensorInfo) -> Sequence[Words]:
    what, module = plan_sentences.tensor_words(tensor)
    return (
        format_size(tensor.size * tensor.count),
        text("html.tensors", count=tensor.count, what=what),
        text(f"plan.kind_{tensor.kind}"),
        " · ".join(filter(None, [module, (tensor.site or "").rpartition("packages/")[2]])),
    )
