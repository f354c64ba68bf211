"""`oomcast plan` end to end, on the virtual GPU."""

import json

import pytest

from oomcast.common.catalog.models import find_model


@pytest.fixture
def model(tmp_path):
    config = find_model("SmolLM2-135M").config() | {"num_hidden_layers": 2}
    (tmp_path / "config.json").write_text(json.dumps(config))
    return tmp_path


def test_the_recipes_options_are_what_runs(oomcast, model):
    options = "--lora 4 --quantize 4bit --batch 2 --accumulation 2 --length 128 --checkpointing"
    options += " --attention eager --optimizer adafactor --gpu 2xT4 --json -"

    done = oomcast("plan", "--model", model, *options.split())

    expected = {
        "lora_rank": 4, "quantization": "4bit", "batch_size": 2, "accumulation": 2,
        "checkpointing": True, "attention": "eager", "autocast": "float16", "parallelism": "ddp",
        "world_size": 2,
    }  # fmt: skip
    setup = json.loads(done.stdout)["setup"]
    assert done.returncode == 0
    assert {key: setup[key] for key in expected} == expected


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ("--model qwen3-8", "Did you mean Qwen/Qwen3-8B"),
        ("--model ./absent", "no folder"),
        ("--model Qwen3-8B --quantize 4bit", "Add --lora"),
        ("--model Qwen3-8B --length 0", "whole number"),
        ("--model Qwen3-8B --parallel fsdp --offload all", "DeepSpeed"),
    ],
)
def test_a_recipe_that_cannot_run_is_refused(oomcast, options, words):
    done = oomcast("plan", "--gpu", "4090", *options.split())

    assert done.returncode == 2
    assert words in done.stderr
