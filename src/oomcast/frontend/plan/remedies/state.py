"""Remedies for what stays all through a run: weights, gradients and optimizer state."""

from __future__ import annotations

from oomcast.common.catalog.settings import Changes
from oomcast.common.messages.text import text
from oomcast.frontend.plan.estimate import View, scaled
from oomcast.frontend.plan.job import Job
from oomcast.frontend.plan.remedies.remedy import METHOD, NUMERICS, Remedies, Remedy, has_trainer
from oomcast.frontend.plan.verdict import Result

_LIGHT_OPTIMIZERS = ("8bit", "adafactor", "sgd", "paged", "cpu")
_ADAM_BYTES = 8  # for each trained weight, in fp32


def precision(job: Job, result: Result) -> Remedies:
    setup, gpu_spec = result.setup, result.gpu_spec
    half = "bf16" if gpu_spec is None or gpu_spec.capability >= (8, 0) else "fp16"
    if setup.dtype != "float32" or setup.quantization:
        return
    changes: Changes = {"precision": half} if has_trainer(result) and not setup.autocast else {}
    transient = 0.9 if setup.autocast else 0.6
    if half == "fp16" and not setup.lora_rank:  # fp16 weights cannot be trained directly
        if changes:
            yield Remedy(
                "precision", text("fixes.autocast", precision=half), changes,
                lambda view: scaled(view, activations=0.7), 0.6, NUMERICS, text("fixes.rounding"),
            )  # fmt: skip
        return
    dtype = "bfloat16" if half == "bf16" else "float16"
    state = 1.0 if setup.lora_rank else 0.5
    factors = {"weights": 0.5, "gradients": state, "optimizer": state, "activations": transient}
    fused = "math" in setup.attention_kernels and half == "bf16"  # fp32 kept it from flash
    factors["attention"] = 0.01 if fused else 1.0
    yield Remedy(
        "precision", text("fixes.dtype", dtype=dtype), changes | {"dtype": dtype},
        lambda view: scaled(view, buffers=0.2, **factors), 0.9, NUMERICS,
        text("fixes.rounding" if setup.lora_rank else "fixes.half_updates"),
    )  # fmt: skip


def adapters(job: Job, result: Result) -> Remedies:
    setup = result.setup
    full = setup.trainable > setup.parameters / 2
    lora: Changes = {"lora": 16} if full else {}
    state = dict.fromkeys(("gradients", "optimizer"), 0.02 if full else 1.0)
    if full and setup.model_type:
        yield Remedy(
            "adapters", text("fixes.lora"), lora,
            lambda view: scaled(view, activations=1.3, **state), 0.9, METHOD, text("fixes.frozen"),
        )  # fmt: skip
    if setup.model_type and not setup.quantization and setup.parallelism in ("single", "ddp"):
        width = 4 if setup.dtype == "float32" else 2
        embeddings = 2 * setup.vocabulary * setup.hidden  # these are not quantized
        weights = 0.53 * max(setup.parameters - embeddings, 0) + width * embeddings

        def effect(view: View) -> View:
            return scaled(view, **state) | {"weights": min(view["weights"], weights)}

        yield Remedy(
            "adapters", text("fixes.qlora" if full else "fixes.quantize"),
            lora | {"quantization": "4bit"}, effect, 1.4, METHOD, text("fixes.quantized"),
        )  # fmt: skip


def optimizer(job: Job, result: Result) -> Remedies:
    setup = result.setup
    light = any(word in setup.optimizer.lower() for word in _LIGHT_OPTIMIZERS)
    slight = result.room > 100 * _ADAM_BYTES * setup.trainable
    if light or slight or not setup.parallelism.startswith(("single", "d")):
        return
    state = 2.1 * setup.trainable
    yield Remedy(
        "optimizer", text("fixes.adam_8bit"), {"optimizer": "adamw_bnb_8bit"},
        lambda view: view | {"optimizer": min(view["optimizer"], state)},
        1.02, NUMERICS, text("fixes.state_8bit"),
    )  # fmt: skip
    yield Remedy(
        "adafactor", text("fixes.adafactor"), {"optimizer": "adafactor"},
        lambda view: scaled(view, optimizer=0.1), 1.1, METHOD, text("fixes.other_optimizer"),
    )  # fmt: skip
