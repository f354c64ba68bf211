"""The recipe: an ordinary Trainer job on rows of one length, which `plan --model` forecasts.

Its options are declared in common/catalog/recipe.py.
"""

from __future__ import annotations

import argparse
import os
import tempfile
from pathlib import Path

import peft
import torch
import transformers
from accelerate.utils import extract_model_from_parallel
from transformers import Trainer

from oomcast.agent import standby
from oomcast.agent.overrides.models import quantization_config
from oomcast.common import process
from oomcast.common.capture.codec import dumps
from oomcast.common.catalog.deepspeed import deepspeed_config
from oomcast.common.catalog.models import find_model
from oomcast.common.catalog.recipe import RECIPE_OPTIONS

STEPS = 3  # optimizer state appears in the first, and the allocator has settled by the third
_DTYPES = {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32"}


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--model")
    for name, spec in RECIPE_OPTIONS.items():
        if spec.kind is bool:
            switch = argparse.BooleanOptionalAction
            parser.add_argument(f"--{name}", action=switch, default=spec.default, help=spec.help)
        else:
            parser.add_argument(f"--{name}", type=spec.kind, default=spec.default, help=spec.help)
    return parser.parse_args()


def model_source(name: str, scratch: str) -> str:
    """Return what to give `from_pretrained`.

    A model of our catalog becomes a folder with its config, so it needs no network and no licence.
    """
    bundled = None if os.path.isdir(name) else find_model(name, exact=True)
    if bundled is None:
        return name
    folder = Path(scratch, bundled.short_name)
    folder.mkdir()
    (folder / "config.json").write_text(dumps(bundled.config()))
    return str(folder)


def weight_dtype(options: argparse.Namespace) -> torch.dtype:
    """Return the dtype of the weights.

    Full tuning in fp16 keeps fp32 weights, because the gradient scaler refuses fp16 ones.
    """
    scaled = options.precision == "fp16" and not options.lora
    name = options.dtype or ("float32" if scaled else _DTYPES[options.precision])
    dtype: torch.dtype = getattr(torch, name)
    return dtype


def can_be_trained(quantization: dict[str, object]) -> bool:
    """Whether adapters can be trained on a checkpoint that was saved with this quantization."""
    return quantization.get("quant_method", "bitsandbytes") in ("bitsandbytes", "gptq", "awq")


def load_model(
    options: argparse.Namespace, source: str
) -> transformers.PreTrainedModel | peft.PeftModel:
    dtype = weight_dtype(options)
    dtype_key = "torch_dtype" if transformers.__version__.startswith("4.") else "dtype"
    settings: dict[str, object] = {dtype_key: dtype}
    if options.attention:
        settings["attn_implementation"] = options.attention
    if options.quantize:
        settings["quantization_config"] = quantization_config(options.quantize, dtype)
        settings["device_map"] = {"": int(os.environ.get("LOCAL_RANK", 0))}
    config = transformers.AutoConfig.from_pretrained(source, trust_remote_code=False)
    if (stored := getattr(config, "quantization_config", None)) and not can_be_trained(stored):
        del config.quantization_config
        settings["config"] = config
    causal = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    kind = "AutoModelForCausalLM" if causal else "AutoModelForImageTextToText"
    if config.is_encoder_decoder:
        kind = "AutoModelForSeq2SeqLM"
    model = getattr(transformers, kind).from_pretrained(source, **settings)
    model.config.use_cache = False
    if not options.lora:
        return model
    adapter = peft.LoraConfig(
        r=options.lora,
        lora_alpha=2 * options.lora,
        target_modules="all-linear",
        task_type="SEQ_2_SEQ_LM" if config.is_encoder_decoder else "CAUSAL_LM",
    )
    return peft.get_peft_model(model, adapter)


def sharding(options: argparse.Namespace) -> dict[str, object]:
    """Return the fields of TrainingArguments that choose DeepSpeed, FSDP or DDP."""
    parallel = options.parallel or ""
    if parallel.startswith("zero") or options.offload:
        stage = int(parallel[-1]) if parallel.startswith("zero") else None
        return {"deepspeed": deepspeed_config(stage, options.offload)}
    if parallel == "fsdp":
        return {"fsdp": "full_shard auto_wrap"}
    return {"ddp_find_unused_parameters": False}


def training_arguments(options: argparse.Namespace, output: str) -> transformers.TrainingArguments:
    return transformers.TrainingArguments(
        output_dir=output,
        max_steps=STEPS,
        per_device_train_batch_size=options.batch,
        gradient_accumulation_steps=options.accumulation,
        gradient_checkpointing=options.checkpointing,
        gradient_checkpointing_kwargs={"use_reentrant": False},
        optim=options.optimizer,
        bf16=options.precision == "bf16",
        fp16=options.precision == "fp16",
        save_strategy="no",
        report_to="none",
        **({"use_liger_kernel": True} if options.liger else {}),
        **sharding(options),
    )


def rows(options: argparse.Namespace, world_size: int) -> list[dict[str, torch.Tensor]]:
    """Return enough identical rows for every step. Each tensor is [length], and fully labelled."""
    tokens = torch.arange(options.length) % 200 + 10
    row = {"input_ids": tokens, "attention_mask": torch.ones_like(tokens), "labels": tokens}
    return [row] * (STEPS * options.batch * options.accumulation * world_size)


def collate_padded(rows: list[dict[str, torch.Tensor]]) -> dict[str, torch.Tensor]:
    """Stack rows into [batch, length] tensors, and mark one token as padding in all but one row.

    Real rows are uneven, and a mask with any padding in it changes the attention kernel.
    """
    batch: dict[str, torch.Tensor] = transformers.default_data_collator(rows)
    batch["attention_mask"][1:, -1] = 0
    return batch


def main() -> None:
    extract_model_from_parallel(torch.nn.Identity())  # Each trial would repeat what this imports.
    standby.copy_now(before_arguments=True)
    options = parse()
    with tempfile.TemporaryDirectory() as scratch:
        arguments = training_arguments(options, scratch)  # first, so that ZeRO-3 shards the load
        model = load_model(options, model_source(options.model, scratch))
        data = rows(options, arguments.world_size)
        collate = collate_padded if options.padded else None
        Trainer(model, arguments, collate, train_dataset=data).train()


if __name__ == "__main__":
    main()
    # Taking torch apart at the exit takes a tenth of a trial's time, and nothing is left to save.
    process.exit_now()
