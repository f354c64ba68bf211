"""Finding a GPU by the names that people type, and the table of `oomcast gpus`."""

import json
import re

import pytest

from oomcast.common.catalog.gpus import COMMON_GPUS, GPUS, find_gpu, find_gpus, option_name
from oomcast.frontend.explain.next_step import gpu_name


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
        ("H100-94GB", "H100 NVL", None),
        ("NVIDIA GH200 480GB", "GH200", None),
        ("DGX Spark", "GB10", None),
        ("NVIDIA H20-3e", "H20-3e", None),
        ("NVIDIA B300 SXM6 AC", "B300", None),
        ("NVIDIA GeForce RTX 4070 Ti SUPER", "RTX 4070 Ti Super", None),
        ("NVIDIA GeForce RTX 4090 Laptop GPU", "RTX 4090 Laptop", None),
        ("NVIDIA GeForce RTX 5090 D v2", "RTX 5090D V2", None),
        ("NVIDIA RTX PRO 6000 Blackwell Max-Q Workstation Edition", "RTX PRO 6000", None),
        ("2x4060ti-16gb", "RTX 4060 Ti 16GB", 2),
        ("Quadro RTX 8000", "RTX 8000", None),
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


@pytest.mark.parametrize("gpu_spec", [each for each in GPUS if each.measured], ids=option_name)
def test_a_measured_capacity_is_the_figure_in_the_log_that_it_quotes(gpu_spec):
    figure, unit = re.findall(r"(\d[\d,.]*) ?([MG])i?B", gpu_spec.source)[-1]
    logged = float(figure.replace(",", "")) * (2**20 if unit == "M" else 2**30)

    assert gpu_spec.capacity == pytest.approx(logged, abs=1)


def test_the_common_gpus_are_in_order_of_size():
    sizes = [round(each.capacity / 2**30 + 0.25) for each in COMMON_GPUS if each.vendor == "nvidia"]

    assert sizes == sorted(sizes)


@pytest.mark.parametrize(
    ("gib", "name"), [(23.52, "4090"), (23.56, "3090"), (23.69, "3090"), (79.18, "H100-80GB")]
)
def test_a_logged_capacity_gives_its_gpu_under_any_driver(gib, name):
    assert gpu_name(round(gib * 2**30), "cuda") == name
