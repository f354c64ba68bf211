"""Finding a GPU by the names that people type, and the table of `oomcast gpus`."""

import json

import pytest

from oomcast.common.catalog.gpus import GPUS, find_gpu, find_gpus, option_name


@pytest.mark.parametrize(
    ("words", "name", "count"),
    [
        ("4090", "RTX 4090", None),
        ("NVIDIA GeForce RTX 4090", "RTX 4090", None),
        ("4x4090", "RTX 4090", 4),
        ("4090x4", "RTX 4090", 4),
        ("8 × a100-80g", "A100 80GB", 8),
        ("NVIDIA A100-SXM4-80GB", "A100 80GB", None),
        ("NVIDIA H100 80GB HBM3", "H100 80GB", None),
        ("Tesla V100-SXM2-32GB", "V100 32GB", None),
        ("A10G", "A10G", None),
        ("24GB", "RTX 4090", None),
        ("2xMI300X", "MI300X", 2),
        ("4090-48GB", "RTX 4090 48GB", None),
    ],
)
def test_names_as_people_type_them(words, name, count):
    gpu_spec, found = find_gpus(words)

    assert (gpu_spec.name, found) == (name, count)


@pytest.mark.parametrize("gpu_spec", [*GPUS, find_gpu("4090-48GB"), find_gpu("20GB")])
def test_the_name_that_is_printed_can_be_typed(gpu_spec):
    assert find_gpus(option_name(gpu_spec, 4)) == (gpu_spec, 4)


def test_the_table_in_json_and_in_chinese(oomcast):
    gpu_specs = json.loads(oomcast("gpus", "--json", "-").stdout)["gpus"]
    chinese = oomcast("gpus", "mi250", "--lang", "zh").stdout

    assert len(gpu_specs) == len(GPUS)
    assert {gpu_spec["measured"] for gpu_spec in gpu_specs if gpu_spec["vendor"] == "amd"} == {
        False
    }
    assert "未实测" in chinese
