"""Finding this machine's GPUs, with a made-up driver in place of NVML's."""

from dataclasses import dataclass, field

import pynvml
import pytest

from oomcast.common.errors import InputError
from oomcast.frontend.plan import local_gpus as module

GIB = 2**30


@dataclass
class Device:
    name: str
    gib: int | None
    cores: int = 1
    uuid: str = "GPU-0"
    instances: list = field(default_factory=list)


def unsupported(*_):
    raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)


@pytest.fixture
def found(monkeypatch):
    def find(devices, **variables):
        parents = {id(part): device for device in devices for part in device.instances}
        by_uuid = {part.uuid: part for device in devices for part in device.instances}

        def memory(device, version=None):
            if device.gib is None or version:
                unsupported()
            return pynvml.c_nvmlMemory_t(total=device.gib * GIB)

        for name, function in {
            "Init": lambda: None,
            "Shutdown": lambda: None,
            "DeviceGetCount": lambda: len(devices),
            "DeviceGetHandleByIndex": devices.__getitem__,
            "DeviceGetHandleByUUID": by_uuid.__getitem__,
            "DeviceGetName": lambda device: device.name,
            "DeviceGetUUID": lambda device: device.uuid,
            "DeviceGetMemoryInfo": memory,
            "DeviceGetCudaComputeCapability": lambda device: (8, 0),
            "DeviceGetNumGpuCores": lambda device: device.cores,
            "DeviceGetMaxClockInfo": lambda device, clock: 1000,
            "DeviceGetMigMode": lambda device: [1, 1] if device.instances else unsupported(),
            "DeviceGetMaxMigDeviceCount": lambda device: len(device.instances),
            "DeviceGetMigDeviceHandleByIndex": lambda device, index: device.instances[index],
            "DeviceIsMigDeviceHandle": lambda device: id(device) in parents,
            "DeviceGetDeviceHandleFromMigDeviceHandle": lambda device: parents[id(device)],
        }.items():
            monkeypatch.setattr(pynvml, f"nvml{name}", function)
        for name in ("CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER"):
            monkeypatch.delenv(name, raising=False)
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        return [(each.name, each.capacity // GIB) for each in module.local_gpus()]

    return find


def test_cuda_numbers_the_fastest_gpu_first_unless_it_is_told_not_to(found):
    mixed = [Device("NVIDIA GeForce RTX 3060", 12, 3584), Device("NVIDIA RTX 4090", 24, 16384)]
    first = {"CUDA_VISIBLE_DEVICES": "0"}

    assert found(mixed, **first) == [("RTX 4090", 24)]
    assert found(mixed, **first, CUDA_DEVICE_ORDER="PCI_BUS_ID") == [("RTX 3060", 12)]


def test_a_gpu_with_no_memory_of_its_own_has_the_ram(found):
    assert [gib for _, gib in found([Device("NVIDIA GB10", None)])] == [module.local_ram() // GIB]


def test_a_mig_instance_has_its_own_memory(found):
    parts = [Device("MIG 1g.10gb", 10, uuid="MIG-a"), Device("MIG 2g.20gb", 20, uuid="MIG-b")]
    divided = [Device("NVIDIA A100-SXM4-80GB", 80, instances=parts)]

    assert found(divided) == [("A100 80GB MIG", 10)]
    assert found(divided, CUDA_VISIBLE_DEVICES="MIG-b") == [("A100 80GB MIG", 20)]


def test_an_npu_is_not_taken_for_a_misspelt_gpu():
    with pytest.raises(InputError, match="Ascend"):
        module.parse_gpu("8x910B")
