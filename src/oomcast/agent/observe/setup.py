"""Describes the job as it really runs, on a virtual or a real GPU."""

from __future__ import annotations

import atexit
import collections
import contextlib
import os
import sys
import weakref
from typing import Any

import torch

from oomcast.agent import patching
from oomcast.agent.forecast.record import findings
from oomcast.agent.observe import parallelism
from oomcast.agent.observe.batches import BatchInfo
from oomcast.agent.observe.steps import Listener, tracker
from oomcast.common.allocator import settings_text
from oomcast.common.capture.file import Writer
from oomcast.common.capture.job import Setup
from oomcast.common.catalog.frameworks import PACKAGED_FRAMEWORKS

LIBRARIES = "torch transformers peft accelerate deepspeed bitsandbytes trl liger_kernel"
FUSED_LOSSES = ("liger_kernel", "cut_cross_entropy", "unsloth")
QUANTIZED_LAYERS = {"Linear4bit": "4bit", "Linear8bitLt": "8bit"}


def versions() -> dict[str, str]:
    packages = [framework.package for framework in PACKAGED_FRAMEWORKS]
    modules = {name: sys.modules.get(name) for name in [*LIBRARIES.split(), *packages]}
    found = {name: getattr(module, "__version__", None) for name, module in modules.items()}
    return {name: str(version) for name, version in found.items() if version}


class SetupRecorder(Listener):
    """Writes a new record whenever more is known, since the job may end at any moment."""

    def __init__(self, writer: Writer, virtual: bool) -> None:
        self._writer, self._virtual, self._process = writer, virtual, os.getpid()
        self._first_called: Any = lambda: None
        self._written = Setup()
        self._said: set[str] = set()
        self._optimizer, self._counts_items = "", False
        self._rows: int | None = None
        self._accumulation, self._steps = 1, 0

    def install(self) -> None:
        tracker().listeners.insert(0, self)
        self._hook = torch.nn.modules.module.register_module_forward_pre_hook(self._called)
        atexit.register(self.write)

        @patching.when_imported("transformers.loss.loss_utils")
        def _(module: Any) -> None:
            patching.wrap(module, "fixed_cross_entropy", optional=True)(self._cross_entropy)

    def _called(self, module: Any, arguments: Any) -> None:
        if next(module.parameters(), None) is not None:
            self._first_called = weakref.ref(module)
            self._hook.remove()

    def _cross_entropy(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        count = args[2] if len(args) > 2 else kwargs.get("num_items_in_batch")
        self._counts_items |= count is not None
        return original(*args, **kwargs)

    def training_began(self, trainer: Any) -> None:
        self.write()

    def optimizer_began(self, optimizer: Any) -> None:
        self._optimizer = self._optimizer or type(optimizer).__name__
        if not self._steps:
            self._accumulation = max(tracker().backward_passes, 1)

    def step_ended(self, step: int, batches: list[BatchInfo]) -> None:
        self._steps += 1
        if self._steps <= 2:
            if batches and not self._rows:
                self._rows = batches[0].signature.size or None
            self.write()

    def write(self) -> None:
        if os.getpid() != self._process or os.environ.get("RANK", "0") != "0":
            return
        if self._written.framework != "plain" and tracker().trainer is None:
            return  # the Trainer has been collected, and what it showed still holds
        with contextlib.suppress(*(() if self._virtual else (Exception,))):  # never kill a real job
            model = self._model()
            setup = self._describe(model)
            if model is not None and setup != self._written:
                self._written = setup
                self._writer.write(setup)
            if model is not None and self._virtual and self._steps:
                notes = findings.find(setup, model, tracker().trainer)
                self._writer.write(*(note for note in notes if note.text.id not in self._said))
                self._said.update(note.text.id for note in notes)

    def _model(self) -> Any:
        trainer = tracker().trainer
        if trainer is not None:
            return trainer.model_wrapped
        candidates = [self._first_called()]
        if self._virtual:
            from oomcast.agent.forecast.record.owners import models

            candidates += models.known()
        return max((m for m in candidates if m is not None), key=_importance, default=None)

    def _describe(self, model: Any) -> Setup:
        setup = Setup(versions(), allocator=settings_text(os.environ), optimizer=self._optimizer)
        setup.batch_size, setup.accumulation = self._rows, self._accumulation
        setup.counts_items = self._counts_items
        if model is not None:
            _describe_weights(setup, model)
            _describe_config(setup, model)
            parallelism.describe(setup, model, tracker().trainer)
        if tracker().trainer is not None:
            _describe_trainer(setup, tracker().trainer)
        if self._virtual:
            _describe_virtual(setup, self._steps > 0)
        return setup


def _importance(model: Any) -> tuple[bool, int, int]:
    parameters = list(model.parameters())
    trained = any(parameter.requires_grad for parameter in parameters)
    return trained, sum(map(_elements, parameters)), len(list(model.modules()))


def _elements(parameter: Any) -> int:
    if shape := getattr(getattr(parameter, "quant_state", None), "shape", None):
        return int(torch.Size(shape).numel())
    whole = getattr(parameter, "_unpadded_unsharded_size", None)  # FSDP's flat parameters
    return int(whole.numel() if whole else getattr(parameter, "ds_numel", parameter.numel()))


def _describe_weights(setup: Setup, model: Any) -> None:
    by_dtype: collections.Counter[Any] = collections.Counter()
    for parameter in model.parameters():
        count = _elements(parameter)
        setup.parameters += count
        setup.trainable += count * parameter.requires_grad
        by_dtype[parameter.dtype] += count * parameter.is_floating_point()
    setup.dtype = _name(max(by_dtype, key=by_dtype.__getitem__, default=""))
    for module in model.modules():
        setup.quantization = setup.quantization or QUANTIZED_LAYERS.get(type(module).__name__)
        if hasattr(module, "qweight") and hasattr(module, "in_features"):
            setup.parameters += module.in_features * module.out_features
        if isinstance(vars(module).get("r"), dict) and hasattr(module, "lora_A"):
            setup.lora_rank = max([setup.lora_rank or 0, *module.r.values()]) or None
        setup.checkpointing |= vars(module).get("gradient_checkpointing") is True
        forward = vars(module).get("forward", type(module).forward)
        home = getattr(forward, "__module__", None) or ""
        setup.fused_loss |= home.startswith(FUSED_LOSSES) and "lm_head" in module._modules


def _describe_config(setup: Setup, model: Any) -> None:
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


def _describe_trainer(setup: Setup, trainer: Any) -> None:
    args = trainer.args
    homes = [kind.__module__.partition(".")[0] for kind in type(trainer).__mro__]
    in_use = (
        framework.name
        for framework in PACKAGED_FRAMEWORKS
        if framework.package in homes
        or (not framework.is_library and framework.package in sys.modules)
    )
    setup.framework = next(in_use, "trainer")
    setup.batch_size = args.per_device_train_batch_size
    setup.eval_batch_size = args.per_device_eval_batch_size
    setup.accumulation = args.gradient_accumulation_steps
    setup.optimizer = str(getattr(args.optim, "value", args.optim))
    setup.autocast = "bfloat16" if args.bf16 else "float16" if args.fp16 else None
    setup.fused_loss |= getattr(args, "loss_type", None) == "chunked_nll"
    if setup.fused_loss:  # it is handed the count by the same rule as the stock loss
        setup.counts_items |= bool(getattr(trainer, "model_accepts_loss_kwargs", False))


def _describe_virtual(setup: Setup, trained: bool) -> None:
    from oomcast.agent.forecast.record.owners import models
    from oomcast.agent.virtual_gpu.machine import machine

    setup.allocator = machine.allocator_settings or setup.allocator
    setup.attention_kernels = sorted(machine.attention_kernels)
    if trained:
        setup.checkpointing = models.recomputed
        setup.autocast = _name(models.autocast) if models.autocast else None


def _name(dtype: Any) -> str:
    return str(dtype).removeprefix("torch.")
