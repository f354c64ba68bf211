"""The capture's records of GPU memory. Sizes are bytes, and steps count from 1."""

from __future__ import annotations

from dataclasses import dataclass, field

from oomcast.common.terms import Kind, Phase

# In `Batch.shapes`, for a trainer that generates its batches: a rollout's prompts, the completions
# of each, and the tokens of a prompt and of a completion.
ROLLOUT = "rollout"


@dataclass
class Batch:
    """One micro-batch: the shape of each of its tensors, and the dataset's rows in it."""

    shapes: dict[str, list[int]] = field(default_factory=dict)
    rows: list[int] = field(default_factory=list)  # indices into the dataset, longest row first
    length: int = 0  # tokens, after padding
    longest_row: int = 0  # tokens, if the rows are joined end to end into `length`; otherwise 0


@dataclass
class Step:
    """The memory of one optimizer step on one GPU.

    From the failing step on, the figures are what the step would need.
    """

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
    """A tensor, or several alike, with the module and the line (`site`) that made it."""

    size: int
    kind: Kind
    shape: list[int] = field(default_factory=list)
    dtype: str = ""
    module: str = ""
    site: str | None = None
    count: int = 1  # live tensors just like it; `size` is that of one


@dataclass
class Moment:
    """What was alive on a GPU at one instant."""

    step: int  # 0 during set-up
    phase: Phase
    allocated: int
    reserved: int
    breakdown: dict[str, int] = field(default_factory=dict)  # by `Kind`; adds up to `allocated`
    tensors: list[TensorInfo] = field(default_factory=list)  # the largest
    batch: Batch | None = None


@dataclass
class Failure:
    """The first allocation of a process that did not fit on a GPU.

    `Capture.first_failure` says which one counts when there are several.
    """

    gpu: int
    steps_done: int
    requested: int
    moment: Moment
    tensor: TensorInfo | None = None
    step_needs: int = 0  # the peak allocated by the failing step, had there been no limit
    later_failures: int = 0


@dataclass
class Usage:
    """The peak memory of one GPU over the whole run. The last one for each GPU counts."""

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
    fails_with_less: int = 0  # bytes that fragmentation may take, if it would not fit without them
    # In a job with rollouts, the most that each phase has allocated in its heaviest step.
    phase_peaks: dict[str, int] = field(default_factory=dict)


@dataclass
class WithExpandableSegments:
    """A run that fails was replayed with expandable segments, and then fitted like this."""

    usages: list[Usage]


@dataclass
class Leak:
    """Memory that survives every step, and the step at which it would fill the GPU."""

    gpu: int
    bytes_per_step: int
    tensor: TensorInfo | None = None
    holder: str | None = None  # such as `LoggingTrainer.history (list)`
    fatal_step: int | None = None


@dataclass
class Timeline:
    """Samples across the step that decides the verdict: the bytes alive by kind, and the phase."""

    gpu: int
    step: int
    series: dict[str, list[int]] = field(default_factory=dict)
    phases: list[str] = field(default_factory=list)


@dataclass
class Coverage:
    """How much of the run was forecast. It is written again as the job goes on; the last counts."""

    steps: int = 0
    total_steps: int | None = None
    executed: int = 0
    first_step: int = 1
    phases: list[str] = field(default_factory=list)  # training, evaluation, generation, saving
    order_known: bool = True
    finished: bool = False  # the forecast is complete: nothing more will come
    cut_short: bool = False  # the time budget ran out before the job's last step
    rest_is_bounded: bool = False  # no step that was cut off can be heavier than those covered
    trainings: int = 1  # that `steps` and `total_steps` add up. Each trainer counts its own from 1.
    read_step: int = 0  # up to which batches were read ahead, and the heaviest of them forecast

    @property
    def last_step(self) -> int:
        return self.first_step + self.steps - 1
