"""Records that say what memory did. Sizes are bytes, and steps count from 1."""

from __future__ import annotations

from dataclasses import dataclass, field

KINDS = ("weights", "gradients", "optimizer", "activations", "attention", "logits", "buffers")


@dataclass
class Batch:
    shapes: dict[str, list[int]] = field(default_factory=dict)
    rows: list[int] = field(default_factory=list)  # indices into the dataset, longest row first
    length: int = 0  # tokens, after padding


@dataclass
class Step:
    """One optimizer step on one GPU. From the failing step on, figures are what it would need."""

    step: int
    peak_allocated: int
    peak_reserved: int
    allocated: int  # at its end
    reserved: int
    batch: Batch | None = None  # its largest micro-batch
    gpu: int = 0  # the rank, or the GPU within one process
    executed: bool = True
    fails: bool = False


@dataclass
class TensorInfo:
    size: int
    kind: str
    shape: list[int] = field(default_factory=list)
    dtype: str = ""
    module: str = ""
    site: str | None = None
    count: int = 1  # live tensors just like it; `size` is that of one


@dataclass
class Moment:
    """What was alive on a GPU at one instant."""

    step: int  # 0 during set-up
    phase: str  # setup, forward, backward, optimizer, evaluation, checkpoint
    allocated: int
    reserved: int
    breakdown: dict[str, int] = field(default_factory=dict)  # by KINDS; adds up to `allocated`
    tensors: list[TensorInfo] = field(default_factory=list)  # the largest
    batch: Batch | None = None


@dataclass
class Failure:
    """The first allocation that does not fit on a GPU."""

    gpu: int
    steps_done: int
    requested: int
    moment: Moment
    tensor: TensorInfo | None = None
    step_needs: int = 0  # the peak allocated by the failing step, had there been no limit
    later_failures: int = 0


@dataclass
class Usage:
    """One GPU over the whole run. The last one for each GPU counts."""

    gpu: int
    limit: int  # the most that PyTorch could reserve
    peak_allocated: int  # up to the failure, if there is one
    peak_reserved: int
    needed_allocated: int  # to finish
    needed_reserved: int
    peak: Moment | None = None  # at `needed_allocated`
    reserved_range: list[int] | None = None  # least and most, where the timing of streams matters
    setup_allocated: int = 0  # the peak before the first step
    typical_allocated: int = 0  # the peak of the median step
    typical_length: int = 0
    retries: int = 0


@dataclass
class Leak:
    gpu: int
    bytes_per_step: int
    tensor: TensorInfo | None = None
    holder: str | None = None  # such as `LoggingTrainer.history (list)`
    fatal_step: int | None = None


@dataclass
class Timeline:
    """The deciding step, sampled: bytes alive by kind at each point, and the phase there."""

    gpu: int
    step: int
    series: dict[str, list[int]] = field(default_factory=dict)
    phases: list[str] = field(default_factory=list)


@dataclass
class Coverage:
    """How much of the run was forecast. Written as it goes; the last one counts."""

    steps: int = 0
    total_steps: int | None = None
    executed: int = 0
    first_step: int = 1
    phases: list[str] = field(default_factory=list)  # training, evaluation, generation, saving
    order_known: bool = True
    finished: bool = False  # the forecast is complete: nothing more will come
    cut_short: bool = False  # the time budget ran out before the job's last step
