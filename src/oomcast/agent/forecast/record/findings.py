"""Reports what really ran, where that differs from what was asked for or is likely to surprise."""

from __future__ import annotations

import re
from collections.abc import Iterator

import torch

from oomcast.agent.forecast.record.owners import models
from oomcast.agent.hooks.adapter import TrainerAdapter
from oomcast.agent.observe.setup import QUANTIZED_LAYERS
from oomcast.agent.virtual_gpu.machine import machine
from oomcast.agent.virtual_gpu.stubs import quantized
from oomcast.agent.virtual_gpu.stubs.transformers import asked_to_checkpoint, loaded
from oomcast.agent.virtual_gpu.vllm import engine
from oomcast.common.capture.job import Note, Setup
from oomcast.common.messages.text import Text, text

VISION = re.compile(r"(?:^|\.)(?:vision_\w+|visual|vpm|(?:image|video)_(?:tower|encoder))\.")
WORTH_SAYING = 2**28  # bytes of fp32 weights, below which they are not worth a finding


class VirtualGpuFacts:
    """Tells `SetupRecorder` what only the virtual GPU knows of a job, such as its kernels.

    It implements `observe.setup.VirtualFacts`.
    """

    def models(self) -> list[torch.nn.Module]:
        return models.known()

    def describe(self, setup: Setup, trained: bool) -> None:
        for budget in engine.started:
            setup.engine_share, setup.engine_sleep = budget.share, budget.sleeps
            setup.engine_length = budget.max_model_len
        setup.allocator = machine.allocator_settings or setup.allocator
        setup.attention_kernels = sorted(machine.attention_kernels)
        if trained:
            setup.checkpointing = models.recomputed
            setup.autocast = _name(models.autocast) if models.autocast else None
            if setup.attention == "eager" and models.built_scores is False:
                setup.attention = ""  # It has no attention, or a library has put in its own.

    def findings(
        self, setup: Setup, model: torch.nn.Module, trainer: TrainerAdapter | None
    ) -> list[Note]:
        by_setting = {
            "quantization": _quantization(model),
            "checkpointing": _checkpointing(setup, model, trainer),
            "attention": _ignored_attention(setup),
            "fused_loss": _fused_kernels(setup, model, trainer),
        }
        ignored = [(name, found) for name, findings in by_setting.items() for found in findings]
        return [
            *(Note("finding", found) for found in _dtype(setup, model)),
            *(Note("finding", found, ignored_setting=name) for name, found in ignored),
            *(Note("finding", found) for found in (*_attention(setup), *_vision(model))),
        ]


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _dtype(setup: Setup, model: torch.nn.Module) -> Iterator[Text]:
    """Yield the findings about weights that are in fp32, probably by accident."""
    stored = next((loaded[module] for module in model.modules() if module in loaded), None)
    wide = [p for p in model.parameters() if p.dtype is torch.float32]
    size = sum(4 * getattr(p, "ds_numel", p.numel()) for p in wide)
    frozen = sum(4 * p.numel() for p in wide if not p.requires_grad)
    if setup.quantization and frozen > WORTH_SAYING:
        yield text("findings.upcast", size=frozen)
    elif setup.dtype == "float32" and stored in (torch.float16, torch.bfloat16):
        yield text("findings.widened", size=size, stored=_name(stored))
    elif setup.dtype == "float32" and setup.autocast and frozen > WORTH_SAYING:
        yield text("findings.autocast_only", size=frozen, dtype=setup.autocast)
    mixed = setup.autocast or setup.parallelism.startswith("fsdp")  # which casts as it gathers
    if setup.dtype == "float32" and not mixed and size > WORTH_SAYING:
        yield text("findings.float32")


def _quantization(model: torch.nn.Module) -> Iterator[Text]:
    """Yield a finding if bitsandbytes' layers were asked for, and much of the model has none."""
    if quantized.asked_for.isdisjoint(model.modules()):
        return
    experts = [
        weight
        for name, weight in model.named_parameters()
        if "experts" in name and weight.dim() == 3 and weight.is_floating_point()
    ]
    if not any(type(module).__name__ in QUANTIZED_LAYERS for module in model.modules()):
        yield text("findings.unquantized")
    elif experts:
        size = sum(weight.numel() * weight.element_size() for weight in experts)
        yield text("findings.experts", size=size)


def _ignored_attention(setup: Setup) -> Iterator[Text]:
    """Yield a finding if the model is set to a fused kernel, and computes the scores by itself."""
    if setup.attention not in ("", "eager") and models.built_scores and not setup.attention_kernels:
        yield text("findings.attention_ignored", asked=setup.attention)


def _fused_kernels(
    setup: Setup, model: torch.nn.Module, trainer: TrainerAdapter | None
) -> Iterator[Text]:
    """Yield a finding if Liger's kernels were switched on, and it has none for this model."""
    if trainer is not None and trainer.asks_for_liger:
        homes = (getattr(module.forward, "__module__", None) or "" for module in model.modules())
        if not any(home.startswith("liger_kernel") for home in homes):
            yield text("findings.liger", model=setup.model_type or setup.model)


def _checkpointing(
    setup: Setup, model: torch.nn.Module, trainer: TrainerAdapter | None
) -> Iterator[Text]:
    """Yield a finding if activation checkpointing was switched on, and yet recomputed nothing."""
    asked = trainer is not None and trainer.asks_for_checkpointing
    asked = asked or not asked_to_checkpoint.isdisjoint(model.modules())
    flagged = [m for m in model.modules() if vars(m).get("gradient_checkpointing") is True]
    if (asked or flagged) and not setup.checkpointing:
        evaluating = flagged and not any(module.training for module in flagged)
        yield text("findings.checkpointing_eval" if evaluating else "findings.checkpointing")


def _attention(setup: Setup) -> Iterator[Text]:
    """Yield a finding if attention builds the whole matrix of scores."""
    if setup.attention == "eager":
        yield text("findings.eager")
    if "math" in setup.attention_kernels:
        yield text("findings.math")


def _vision(model: torch.nn.Module) -> Iterator[Text]:
    """Yield a finding if there are LoRA adapters in a vision encoder.

    They land there when its layers have the same names as the language model's.
    """
    trained = (name for name, parameter in model.named_parameters() if parameter.requires_grad)
    adapters = [name for name in trained if "lora_A" in name and VISION.search(name)]
    if adapters:
        tower = adapters[0][: VISION.search(adapters[0]).end() - 1]  # type: ignore[union-attr]
        yield text("findings.vision", count=len(adapters), tower=tower.rpartition(".")[2])
