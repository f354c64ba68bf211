"""Records what kind of work a process did, so that a job which never trained is not said to fit."""

from __future__ import annotations

import ast
import atexit
import dataclasses
import os
import sys
import traceback
import weakref
from collections.abc import Callable
from types import CodeType, FrameType

import torch

from oomcast.agent import crashes, frames, patching, pytree
from oomcast.agent.forecast.record.owners import models
from oomcast.agent.observe.batches import BatchInfo
from oomcast.agent.observe.steps import Listener, tracker
from oomcast.agent.source import source_of
from oomcast.agent.virtual_gpu.dispatch import results
from oomcast.agent.virtual_gpu.machine import machine
from oomcast.common import debug, process
from oomcast.common.capture.file import Writer
from oomcast.common.capture.job import Work


class WorkRecorder(Listener):
    """Writes a `Work` record whenever more is known, since the job may end at any moment."""

    def __init__(self, writer: Writer) -> None:
        self._writer, self._process = writer, process.identity()
        self._work, self._written = Work(), Work()
        self._stepped: weakref.WeakSet[torch.optim.Optimizer] = weakref.WeakSet()
        # The stack at the last step, or the model's call: each frame's offset in its bytecode.
        self._offsets: dict[CodeType, int] = {}

    def install(self) -> None:
        tracker().listeners.append(self)
        machine.when_initialized(self._gpu_opened)
        self._hook = torch.nn.modules.module.register_module_forward_pre_hook(self._called)
        patching.wrap(torch.optim.Optimizer, "__init__")(self._new_optimizer)
        # `logging.exception`, `print_exc` and `format_exc` all come through these two.
        patching.wrap(traceback, "print_exception")(self._printing)
        patching.wrap(traceback, "format_exception")(self._printing)
        atexit.register(self._ended)

    def _write(self) -> None:
        if self._work != self._written:
            self._written = dataclasses.replace(self._work)
            self._writer.write(self._work)

    def _gpu_opened(self) -> None:
        self._process = process.identity()  # A fork that uses the GPU is a job of its own.
        self._work.gpus = os.environ.get("CUDA_VISIBLE_DEVICES", "0").partition(",")[0]
        self._write()

    def _called(self, module: torch.nn.Module, arguments: object) -> None:
        """Look for a layer that runs on the GPU. With offloading, only its input may be there."""
        weights = list(module.parameters(recurse=False))
        if weights and any(tensor.is_cuda for tensor in [*weights, *pytree.tensors(arguments)]):
            self._hook.remove()
            self._work.computed_on_gpu = True
            self._progressed()

    def _new_optimizer(
        self, original: Callable[..., None], *args: object, **kwargs: object
    ) -> None:
        original(*args, **kwargs)
        self._work.made_optimizer = True
        self._write()

    def optimizer_began(self, optimizer: torch.optim.Optimizer) -> None:
        if self._work.trained_on_gpu or optimizer in self._stepped:
            return
        self._stepped.add(optimizer)
        weights = [weight for group in optimizer.param_groups for weight in group["params"]]
        of_models = {id(weight) for model in models.known() for weight in model.parameters()}
        # An offloaded optimizer works on copies of weights that run on the GPU.
        copies = self._work.computed_on_gpu and not any(id(w) in of_models for w in weights)
        if copies or any(weight.is_cuda for weight in weights):
            self._work.trained_on_gpu = True
        else:
            self._work.trained_on_cpu = True
        self._write()

    def step_ended(self, step: int, batches: list[BatchInfo]) -> None:
        self._progressed()

    def _progressed(self) -> None:
        """Note where the work is done. An exception that came before it did not end the job."""
        frame: FrameType | None = sys._getframe()
        self._offsets = {}
        while frame is not None:
            self._offsets[frame.f_code], frame = frame.f_lasti, frame.f_back
        self._work.caught = None
        self._write()

    def _printing(self, original: Callable[..., object], *args: object, **kwargs: object) -> object:
        error = sys.exc_info()[1]
        if isinstance(error, Exception) and process.identity() == self._process:
            with debug.catching("recording an exception that the script caught"):
                if self._may_end_the_work(error):
                    self._work.caught = crashes.describe(error)
                    self._write()
        return original(*args, **kwargs)

    def _may_end_the_work(self, error: Exception) -> bool:
        """Say whether an exception left the script's own code, and any work that it had begun."""
        handler = error.__traceback__
        own = any(not frames.is_installed(frame.filename) for frame in frames.job_frames(error))
        if handler is None or not own or isinstance(error, torch.cuda.OutOfMemoryError):
            return False
        if not self._offsets:
            return True
        code = handler.tb_frame.f_code
        offset = self._offsets.get(code, -1)
        lines = (line for start, end, line in code.co_lines() if line and start <= offset < end)
        return any(_in_one_try(code, line, handler.tb_lineno) for line in lines)

    def _ended(self) -> None:
        self._work.computed_on_gpu |= results.has_multiplied_on_gpu()
        self._write()


def _in_one_try(code: CodeType, first: int, second: int) -> bool:
    """Say whether one `try` holds both of these lines. With no source to read, it is assumed."""
    if (source := source_of(code.co_filename)) is None:
        return True
    bodies = (node.body for node in source.nodes if isinstance(node, ast.Try))
    low, high = sorted((first, second))
    return any(body[0].lineno <= low and high <= (body[-1].end_lineno or 0) for body in bodies)
