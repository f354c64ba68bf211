"""Describes the job as it really runs: its libraries, model, precision and parallelism."""

from __future__ import annotations

import atexit
import collections
import os
import sys
import weakref
from collections.abc import Callable
from types import ModuleType
from typing import Protocol, cast

import torch

from oomcast.agent import faults, patching
from oomcast.agent.hooks.adapter import TrainerAdapter
from oomcast.agent.hooks.rollout_trainers import PPO_MODULES, RolloutTrainer
from oomcast.agent.observe import parallelism
from oomcast.agent.observe.batches import BatchInfo
from oomcast.agent.observe.compiled import NextCall, is_compiling
from oomcast.agent.observe.steps import Listener, tracker
from oomcast.common import process
from oomcast.common.allocator import settings_text
from oomcast.common.capture.file import Writer
from oomcast.common.capture.job import Note, Setup
from oomcast.common.catalog.frameworks import PACKAGED_FRAMEWORKS

LIBRARIES = """torch transformers peft accelerate deepspeed bitsandbytes trl liger_kernel
    pytorch_lightning vllm"""
FUSED_LOSSES = ("liger_kernel", "cut_cross_entropy", "unsloth")
QUANTIZED_LAYERS = {"Linear4bit": "4bit", "Linear8bitLt": "8bit"}


def versions() -> dict[str, str]:
    """The version of each library of interest that the job has imported."""
    packages = [framework.package for framework in PACKAGED_FRAMEWORKS]
    modules = {name: sys.modules.get(name) for name in [*LIBRARIES.split(), *packages]}
    found = {name: getattr(module, "__version__", None) for name, module in modules.items()}
    return {name: str(version) for name, version in found.items() if version}


class VirtualFacts(Protocol):
    """What the virtual GPU knows of a job, beyond what can be seen on a real one."""

    def models(self) -> list[torch.nn.Module]:
        """Every model that the job has loaded or called."""

    def describe(self, setup: Setup, trained: bool) -> None:
        """Correct the set-up by what really ran. `trained` says that a step has ended."""

    def findings(
        self, setup: Setup, model: torch.nn.Module, trainer: TrainerAdapter | None
    ) -> list[Note]:
        """What the user is likely not to know about their job."""


class SetupRecorder(Listener):
    """Writes a `Setup` record whenever more is known, since the job may end at any moment."""

    def __init__(self, writer: Writer, virtual: VirtualFacts | None) -> None:
        self._writer, self._virtual, self._process = writer, virtual, process.identity()
        self._first_called: Callable[[], torch.nn.Module | None] = lambda: None
        self._first_call = NextCall(self._called)
        self._written = Setup()
        self._said: set[str] = set()
        self._optimizer, self._counts_items = "", False
        self._rows: int | None = None
        self._accumulation, self._steps = 1, 0

    def install(self) -> None:
        tracker().listeners.insert(0, self)
        self._first_call.start()
        atexit.register(self.write)

        @patching.when_imported("transformers.loss.loss_utils")
        def _(module: ModuleType) -> None:
            patching.wrap(module, "fixed_cross_entropy", optional=True)(self._cross_entropy)

    def _called(self, module: torch.nn.Module) -> None:
        if next(module.parameters(), None) is not None:
            self._first_called = weakref.ref(module)
            self._first_call.stop()

    def _cross_entropy(
        self, original: Callable[..., object], *args: object, **kwargs: object
    ) -> object:
        if not is_compiling():  # A flag that changed would make the whole model compile again.
            count = args[2] if len(args) > 2 else kwargs.get("num_items_in_batch")
            self._counts_items |= count is not None
        return original(*args, **kwargs)

    def training_began(self, trainer: TrainerAdapter) -> None:
        self._first_call.stop()  # The trainer names its model.
        self.write()

    def optimizer_began(self, optimizer: torch.optim.Optimizer) -> None:
        self._optimizer = self._optimizer or type(optimizer).__name__
        if not self._steps:
            self._accumulation = max(tracker().backward_passes, 1)

    def step_ended(self, step: int, batches: list[BatchInfo]) -> None:
        self._steps += 1
        self._process = process.identity()  # A fork that trains is a job of its own.
        if self._steps <= 2:
            if batches and not self._rows:
                self._rows = batches[0].signature.size or None
            self.write()

    def write(self) -> None:
        """Record the set-up if it has changed. Only rank 0's main process does so."""
        if process.identity() != self._process or os.environ.get("RANK", "0") != "0":
            return
        native, trainer = tracker().native_trainer(), tracker().trainer  # It must stay alive here.
        if self._written.framework != "plain" and native is None:
            return  # The trainer has been garbage collected, and the last record still holds.
        with faults.tolerated(faults.no_setup):
            if trainer and trainer.is_torn_down:
                return
            model = trainer.model if trainer else self._main_model()
            if model is None:
                return
            setup = self._describe(model, trainer)
            if self._steps > 2 and _is_converted(setup, self._written):
                return  # Scripts do that to save the model, and it did not train so.
            if setup != self._written:
                self._written = setup
                self._writer.write(setup)
            if self._virtual and self._steps:
                notes = self._virtual.findings(setup, model, trainer)
                self._writer.write(*(note for note in notes if note.text.id not in self._said))
                self._said.update(note.text.id for note in notes)

    def _main_model(self) -> torch.nn.Module | None:
        """In a loop written by hand, the largest model that is being trained."""
        candidates = [self._first_called(), *(self._virtual.models() if self._virtual else ())]
        return max((m for m in candidates if m is not None), key=_importance, default=None)

    def _describe(self, model: torch.nn.Module, trainer: TrainerAdapter | None) -> Setup:
        setup = Setup(
            versions(),
            allocator=settings_text(dict(os.environ), torch.__version__),
            optimizer=self._optimizer,
        )
        setup.batch_size, setup.accumulation = self._rows, self._accumulation
        setup.counts_items = self._counts_items
        _describe_weights(setup, model)
        _describe_config(setup, model)
        parallelism.describe(setup, model, trainer)
        if trainer:
            trainer.describe(setup)
        if rollouts := trainer and RolloutTrainer.of(trainer.native):
            rollouts.describe(setup)
        elif trainer is None and not sys.modules.keys().isdisjoint(PPO_MODULES):
            setup.update_can_repeat = False
        if self._virtual:
            self._virtual.describe(setup, trained=self._steps > 0)
        return setup


def _is_converted(now: Setup, before: Setup) -> bool:
    """Whether this is the same model as before, with its weights in another dtype."""
    is_same = (now.model, now.parameters) == (before.model, before.parameters)
    return is_same and now.dtype != before.dtype


def _importance(model: torch.nn.Module) -> tuple[bool, int, int]:
    """Sorts a trained model after a frozen one, and then a larger one after a smaller."""
    parameters = list(model.parameters())
    trained = any(parameter.requires_grad for parameter in parameters)
    return trained, sum(map(_elements, parameters)), len(list(model.modules()))


def _elements(parameter: torch.Tensor) -> int:
    """The number of weights in a parameter, before it was quantized or sharded."""
    if shape := getattr(getattr(parameter, "quant_state", None), "shape", None):
        return int(torch.Size(shape).numel())
    whole = getattr(parameter, "_unpadded_unsharded_size", None)  # FSDP's flat parameters
    return int(whole.numel() if whole else getattr(parameter, "ds_numel", parameter.numel()))


def _describe_weights(setup: Setup, model: torch.nn.Module) -> None:
    by_dtype: collections.Counter[torch.dtype] = collections.Counter()
    for parameter in model.parameters():
        count, dtype = _elements(parameter), parameter.dtype
        setup.parameters += count
        setup.trainable += count * parameter.requires_grad
        by_dtype[dtype] += count * dtype.is_floating_point
    setup.dtype = _name(max(by_dtype, key=by_dtype.__getitem__, default=""))
    for module in model.modules():
        setup.quantization = setup.quantization or QUANTIZED_LAYERS.get(type(module).__name__)
        if hasattr(module, "qweight") and hasattr(module, "in_features"):
            setup.parameters += cast(int, module.in_features) * cast(int, module.out_features)
        if isinstance(ranks := vars(module).get("r"), dict) and hasattr(module, "lora_A"):
            setup.lora_rank = max([setup.lora_rank or 0, *ranks.values()]) or None
        setup.checkpointing |= vars(module).get("gradient_checkpointing") is True
        forward = vars(module).get("forward", type(module).forward)
        home = getattr(forward, "__module__", None) or ""
        setup.fused_loss |= home.startswith(FUSED_LOSSES) and "lm_head" in module._modules


def _describe_config(setup: Setup, model: torch.nn.Module) -> None:
    configs = (vars(module).get("config") for module in model.modules())
    config = next((config for config in configs if hasattr(config, "model_type")), None)
    if config is None:
        setup.model = type(model).__name__
        return
    text = config.get_text_config() if hasattr(config, "get_text_config") else config
    setup.model, setup.model_type = str(config.name_or_path), config.model_type
    setup.attention = str(getattr(text, "_attn_implementation", None) or "")
    names = ("vocab_size", "hidden_size", "num_attention_heads", "num_hidden_layers")
    sizes = [size if isinstance(size := getattr(text, name, 0), int) else 0 for name in names]
    setup.vocabulary, setup.hidden, setup.heads, setup.layers = sizes
    method = getattr(getattr(config, "quantization_config", None), "quant_method", None)
    setup.quantization = setup.quantization or getattr(method, "value", method)


def _name(dtype: object) -> str:
    return str(dtype).removeprefix("torch.")
