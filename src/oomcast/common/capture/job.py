"""Records that say what the job was, and how it ended."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from oomcast.common.catalog.gpus import GpuSpec
from oomcast.common.messages.text import Text


@dataclass
class Started:
    """Written by our process, before the job starts."""

    mode: str
    command: list[str]
    folder: str = ""
    gpu_spec: GpuSpec | None = field(default=None, metadata={"stored_as": "card"})
    gpus: int | None = None
    memory_limit: int | None = None
    guard: bool = False
    overrides: dict[str, Any] = field(default_factory=dict)


@dataclass
class Setup:
    """The job as it really ran, which need not be as it was asked to. The last one counts."""

    versions: dict[str, str] = field(default_factory=dict)
    framework: str = "plain"  # plain, trainer, trl, llama-factory, ms-swift, axolotl
    allocator: str = ""  # as PYTORCH_CUDA_ALLOC_CONF spells it
    world_size: int = 1
    ranks_per_node: int = 1
    devices: int = 1  # GPUs that this process sees
    parallelism: str = "single"  # or ddp, fsdp1, fsdp2, zero1..zero3, data-parallel, device-map
    offload: list[str] = field(default_factory=list)  # "optimizer", "parameters"
    model: str = ""
    model_type: str = ""
    parameters: int = 0
    trainable: int = 0
    vocabulary: int = 0
    hidden: int = 0
    heads: int = 0
    layers: int = 0
    dtype: str = ""  # of most of the weights
    autocast: str | None = None
    attention: str = ""  # what the model asks for: eager, sdpa, flash_attention_2
    attention_kernels: list[str] = field(default_factory=list)  # flash, efficient, cudnn, math
    checkpointing: bool = False  # layers were seen to be recomputed
    quantization: str | None = None  # 4bit, 8bit, gptq, awq
    lora_rank: int | None = None
    optimizer: str = ""
    batch_size: int | None = None
    accumulation: int = 1
    eval_batch_size: int | None = None
    counts_items: bool = False  # `num_items_in_batch` was seen to reach the loss
    fused_loss: bool = False


@dataclass
class Note:
    """An `assumption` of the forecast, a `finding` about the job, or a `guess`.

    A guess could change the verdict, and so makes it unknown.
    """

    kind: str
    text: Text
    site: str | None = None  # file:line


@dataclass
class Crash:
    """An exception that ended the job."""

    type: str
    message: str
    traceback: str = ""
    ours: bool = False  # raised by the virtual GPU or the agent, and not by the script


@dataclass
class HostMemory:
    """RAM that one rank would hold in weights and offloaded state."""

    loading: int = 0
    training: int = 0
    saving: int = 0  # on rank 0, which gathers the model for all of them


@dataclass
class Ended:
    """Written by our process, after the job has gone."""

    exit_code: int
    seconds: float = 0.0
    output_tail: str = ""
