"""A job that asked for something, and did not get it, is told so."""

import json

import pytest
import torch
from on_virtual_gpu import notes, on_gpu

from oomcast.common.capture.job import Setup
from oomcast.common.catalog.models import find_model

SMALL = {"num_hidden_layers": 1, "vocab_size": 1024}
FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}


def load(folder, name, config=(), **options):
    import transformers

    (folder / "config.json").write_text(
        json.dumps(find_model(name).config() | SMALL | dict(config))
    )
    options = {"device_map": {"": 0}, **options}
    return transformers.AutoModelForCausalLM.from_pretrained(folder, **options)


def findings(model, trainer=None, /, **setup):
    from oomcast.agent.forecast.record.findings import VirtualGpuFacts

    found = VirtualGpuFacts().findings(Setup(**setup), model, trainer)
    return {note.text.id.removeprefix("findings."): note for note in found}


@on_gpu()
def test_experts_that_bitsandbytes_leaves_in_16_bits(tmp_path):
    import transformers

    bits = {"quantization_config": transformers.BitsAndBytesConfig(load_in_4bit=True)}

    found = findings(load(tmp_path, "Qwen3-30B-A3B", **bits))

    assert found["experts"].text.values["size"] == 128 * 3 * 2048 * 768 * 2
    assert found["experts"].ignored_setting == "quantization"
    assert not findings(load(tmp_path, "Qwen3-30B-A3B"))
    assert not findings(load(tmp_path, "Qwen3-0.6B", **bits))


@on_gpu()
def test_mxfp4_experts_are_unpacked_on_the_gpu_as_they_load(tmp_path):
    import transformers

    widened = transformers.Mxfp4Config(dequantize=True)
    model = load(tmp_path, "gpt-oss-20b", {"torch_dtype": None}, quantization_config=widened)

    weight = model.model.layers[0].mlp.experts.gate_up_proj
    assert (weight.shape, weight.dtype, model.dtype) == ((32, 2880, 5760), *[torch.bfloat16] * 2)
    assert torch.cuda.max_memory_allocated() > torch.cuda.memory_allocated() + weight.nbytes / 2
    assert notes("guess") == []


@pytest.mark.parametrize(("gpu_spec", "dequantize", "guesses"), [
    ("H100", True, []), ("H100", False, ["virtual.not_widened"]), ("A100", False, []),
])  # fmt: skip
@on_gpu()
def test_fp8_is_forecast_wherever_transformers_widens_it(tmp_path, gpu_spec, dequantize, guesses):
    import transformers

    asked = transformers.FineGrainedFP8Config(dequantize=dequantize)
    load(tmp_path, "Qwen3-0.6B", {"quantization_config": FP8}, quantization_config=asked)

    assert notes("guess") == guesses


@on_gpu()
def test_a_device_map_that_leaves_layers_in_ram(tmp_path):
    load(tmp_path, "Qwen3-0.6B", {"num_hidden_layers": 8}, device_map="auto")
    assert notes("finding") == []

    small = {"device_map": "auto", "max_memory": {0: "128MB", "cpu": "8GB"}}
    load(tmp_path, "Qwen3-0.6B", {"num_hidden_layers": 8}, **small)
    assert notes("finding") == ["findings.offloaded"]


@on_gpu()
def test_attention_is_judged_by_what_ran(tmp_path):
    from oomcast.agent.forecast.record.findings import VirtualGpuFacts
    from oomcast.agent.forecast.record.owners import models
    from oomcast.agent.virtual_gpu.journal import ALLOCATE
    from oomcast.agent.virtual_gpu.machine import machine

    def ran(asked):
        models.look_at(made for code, made in machine.journal.drain() if code == ALLOCATE)
        VirtualGpuFacts().describe(setup := Setup(attention=asked), trained=True)
        machine.attention_kernels.clear()
        return list(findings(torch.nn.Identity(), **vars(setup)))

    heads = torch.ones(1, 2, 64, 32, dtype=torch.bfloat16, device="cuda")
    torch.nn.functional.scaled_dot_product_attention(heads, heads, heads)
    (heads[:, :, -1:] @ heads.mT).softmax(-1)  # as Unsloth decodes
    assert ran("eager") == []
    (heads @ heads.mT).softmax(-1)
    assert ran("sdpa") == ["attention_ignored"] and ran("eager") == ["eager"]


@on_gpu()
def test_checkpointing_that_a_models_own_code_swallows(tmp_path):
    import transformers

    class Deaf(transformers.Qwen3ForCausalLM):
        def gradient_checkpointing_enable(self, gradient_checkpointing_kwargs=None):
            pass

    stock = load(tmp_path, "Qwen3-0.6B")
    model = Deaf.from_pretrained(tmp_path)
    assert not findings(model)

    model.gradient_checkpointing_enable()
    stock.gradient_checkpointing_enable()
    stock.gradient_checkpointing_disable()

    assert findings(model)["checkpointing"].ignored_setting == "checkpointing"
    assert not findings(model, checkpointing=True) and not findings(stock)


@on_gpu()
def test_liger_on_a_model_that_it_does_not_know(tmp_path):
    import transformers

    from oomcast.agent.hooks.transformers_adapter import TransformersAdapter

    rows = [{"input_ids": [5] * 8, "labels": [5] * 8}]
    options = {"use_liger_kernel": True, "max_steps": 1, "save_strategy": "no"}
    for name, expected in (("opt-1.3b", ["liger"]), ("Qwen3-0.6B", [])):
        arguments = transformers.TrainingArguments(tmp_path, **options)
        trainer = transformers.Trainer(load(tmp_path, name), arguments, None, rows)
        trainer.train()
        assert list(findings(trainer.model, TransformersAdapter(trainer))) == expected
