"""Steers a dry run: decides which of the job's steps are executed, and records what they allocate.

The job's own loop always runs, so its epochs, counters and conditions are true. Where a template
already tells what an expensive call would allocate, the call is skipped and its result is made up.

- `trainer` and `plain_loop` find the micro-batches. `updates` finds the optimizer's calls, and
  `no_grad_calls` those of evaluation and generation. Each such call becomes a span.
- `scheduler` decides what runs in a micro-batch's span, from the batches that have been read ahead.
- `model_calls` skips the model within a span, where the user's code around it still runs.
- `spans` turns each span into a trace for the templates, and into an entry of the schedule.
- `controller` replays that schedule as it grows, and writes the forecast at the end.
- `expandable` replays it once more with expandable segments, for a run that fragments.
- `module_walks` makes a walk through a model's modules quicker.
"""

from __future__ import annotations

from oomcast.agent.forecast.data import other_ranks, prefetch, workers
from oomcast.agent.forecast.layers.reuse import LayerReuse
from oomcast.agent.forecast.record import module_walks, owners, traits, updates
from oomcast.agent.forecast.record.controller import ReplayController
from oomcast.agent.forecast.record.no_grad_calls import NoGradCalls
from oomcast.agent.forecast.record.plain_loop import PlainLoop
from oomcast.agent.forecast.record.scheduler import MicroBatchScheduler
from oomcast.agent.forecast.record.spans import SpanRecorder
from oomcast.agent.forecast.record.trainer import TrainerForecast
from oomcast.agent.observe.steps import tracker
from oomcast.agent.virtual_gpu.journal import Journal
from oomcast.common.capture.file import Writer
from oomcast.common.capture.request import Request


def install(request: Request, journal: Journal, writer: Writer) -> None:
    recorder = SpanRecorder(request, journal, tracker())
    scheduler = MicroBatchScheduler(recorder)
    no_grad_calls = NoGradCalls(recorder, scheduler.verifier)
    layers = LayerReuse(recorder)
    controller = ReplayController(scheduler, layers, writer)
    tracker().listeners += [recorder, scheduler]
    recorder.before_sample.append(lambda _, trace: owners.models.look_at(trace.allocations))
    layers.install()
    module_walks.install()
    prefetch.install(recorder)
    other_ranks.install()
    workers.install()
    traits.install(writer)
    updates.install(scheduler)
    no_grad_calls.install()
    PlainLoop(scheduler, no_grad_calls, controller).install()
    TrainerForecast(scheduler, no_grad_calls, controller).install()
    controller.install()
