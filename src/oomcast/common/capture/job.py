"""The capture's records of what the job was and how it ended."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from oomcast.common.catalog.gpus import GpuSpec
from oomcast.common.messages.text import Text
from oomcast.common.terms import Mode, NoteKind


@dataclass
class Started:
    """The command and its options, written by our process before the job starts."""

    mode: Mode
    command: list[str]
    folder: str = ""
    gpu_spec: GpuSpec | None = field(default=None, metadata={"stored_as": "card"})
    gpus: int | None = None
    memory_limit: int | None = None
    guard: bool = False
    overrides: dict[str, Any] = field(default_factory=dict)


@dataclass
class Process:
    """The command line of a process in a dry run, written before its first other record."""

    command: list[str]


@dataclass
class Setup:
    """How the job really ran, which may differ from what was asked for. The last one counts."""

    versions: dict[str, str] = field(default_factory=dict)
    framework: str = "plain"  # a name in catalog/frameworks.py, such as trainer or lightning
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
    takes_flags: bool | None = None  # it may read TrainingArguments from its command line
    # The rest are for a trainer that generates its batches.
    algorithm: str = ""  # GRPO, RLOO, OnlineDPO or PPO
    generations: int | None = None  # completions of each prompt
    completion_length: int | None = None
    generation_batch: int | None = None  # completions in one rollout, over all ranks
    rollout_loss: str = ""  # its `loss_type`, unless an option makes it depend on the whole batch
    update_can_repeat: bool = True  # apart from its rollout, as the guard needs
    # These are for vLLM on the trainer's own GPUs, in a forecast.
    engine_share: float | None = None
    engine_sleep: bool = False
    engine_length: int | None = None  # its `max_model_len`


@dataclass
class Note:
    """A remark for the report. `NoteKind` describes the five kinds."""

    kind: NoteKind
    text: Text
    site: str | None = None  # file:line
    ignored_setting: str | None = None  # it says that the job asks for this setting to no effect


@dataclass
class Crash:
    """An exception that ended the job."""

    type: str
    message: str
    traceback: str = ""
    ours: bool = False  # raised by the virtual GPU or the agent, and not by the script
    site: str | None = None  # file:line, in the user's own code if the traceback has any
    doubt: Text | None = None  # why a real run may not raise it


@dataclass
class AlikeLayers:
    """The layers that did just the same as each other whenever a dry run executed them all."""

    lists: dict[str, list[list[int]]]  # by a name such as "32 x LlamaDecoderLayer": positions


@dataclass
class Work:
    """What kind of work a process did in a dry run. The last one counts."""

    gpus: str | None = None  # the first GPU that it can see, once it has used one
    computed_on_gpu: bool = False  # it ran a model or a matrix product there
    made_optimizer: bool = False
    trained_on_gpu: bool = False
    trained_on_cpu: bool = False
    caught: Crash | None = None  # an exception that the script printed, and did no work after


@dataclass
class OldStack:
    """The Python of a job that could not start the virtual GPU, for its own age or its torch's."""

    python: str


@dataclass
class Unsupported:
    """A dry run was ended at its start, since it cannot forecast this framework's jobs."""

    framework: str


@dataclass
class HostMemory:
    """The RAM, in bytes, that one rank would hold in weights and offloaded state at each stage."""

    loading: int = 0
    training: int = 0
    saving: int = 0  # on rank 0, which gathers the model for all of them


@dataclass
class Ended:
    """How the job ended, written by our process afterwards. A signal gives a negative exit code."""

    exit_code: int
    seconds: float = 0.0
    output_tail: str = ""
    stopped: bool = False  # the command was still running, and we ended it
