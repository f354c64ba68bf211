"""A stand-in job for the tests of `plan`, whose captures come from arithmetic, not a launch."""

from dataclasses import dataclass, field
from pathlib import Path
from statistics import median

from oomcast.common.capture.advice import Applied
from oomcast.common.capture.file import Capture, Writer
from oomcast.common.capture.job import Ended, Setup, Started
from oomcast.common.capture.memory import Batch, Coverage, Failure, Moment, Step, TensorInfo, Usage

GIB, MIB = 2**30, 2**20
_FIELDS = {"lora": "lora_rank"}


@dataclass
class Toy:
    """Stands in for `launch`. Each token holds 2 MiB of activations and 1 MiB of logits."""

    weights: int = 14 * GIB
    lengths: tuple = (512, 512, 512)  # one for each step
    setup: dict = field(default_factory=dict)
    records: list = field(default_factory=list)  # appended to every capture
    ignores: tuple = ()  # overrides that do not reach it
    undoes: tuple = ()  # overrides that reach it, and that it then takes back
    exit_code: int = 0
    finished: bool = True
    launches: list = field(default_factory=list)
    files: list = field(default_factory=list)  # the text of each YAML file that it was given

    def __call__(self, command, request, *, env=None, keep=None, **_):
        self.launches.append((command, request, env))
        self.files += [Path(word).read_text() for word in command if word.endswith(".yaml")]
        applied = {k: v for k, v in request.overrides.items() if k not in self.ignores}
        changes = {key: value for key, value in applied.items() if key not in self.undoes}
        setup = self._setup(changes, env or {})
        started = Started(
            "plan", command, "", request.gpu_spec, request.gpus, request.memory_limit, request.guard
        )
        records = [
            started,
            *map(Applied, applied),
            setup,
            *self._memory(request, setup, changes.get("max_length", 2**30)),
            *self.records,
            Ended(self.exit_code, output_tail="the job's last words"),
        ]
        if keep:
            Writer(keep).write(*records)
        return Capture(records=records)

    def _setup(self, changes, env):
        setup = Setup(
            versions={"torch": "2.13.0", "transformers": "5.17.0"}, framework="trainer",
            model_type="llama", parameters=7 * 10**9, trainable=10**7, vocabulary=32000,
            hidden=4096, layers=32, dtype="bfloat16", attention="sdpa", lora_rank=16,
            optimizer="AdamW", batch_size=4, counts_items=True,
            allocator=env.get("PYTORCH_CUDA_ALLOC_CONF", ""),
        )  # fmt: skip
        for key, value in {**self.setup, **changes}.items():
            if hasattr(setup, _FIELDS.get(key, key)):
                setattr(setup, _FIELDS.get(key, key), value)
        return setup

    def _moment(self, step, length, setup, guard):
        rows = 1 if guard else setup.batch_size
        parts = {
            "weights": self.weights // (3 if setup.quantization else 1),
            "activations": rows * length * 2 * MIB // (10 if setup.checkpointing else 1),
            "logits": rows * length * MIB // (20 if setup.fused_loss or guard else 1),
        }
        batch = Batch({"input_ids": [rows, length]}, [100 + step], length)
        logits = TensorInfo(parts["logits"], "logits", [rows, length, 32000], "float32", "lm_head")
        total = sum(parts.values())
        return Moment(step, "forward", total, total, parts, [logits], batch)

    def _memory(self, request, setup, cap):
        limit = request.memory_limit or request.gpu_spec.capacity - request.gpu_spec.overhead
        lengths = [min(length, cap) for length in self.lengths]
        moments = [self._moment(i, n, setup, request.guard) for i, n in enumerate(lengths, 1)]
        for at in moments:
            yield Step(at.step, at.allocated, at.allocated, self.weights, at.allocated, at.batch)
        if failing := [at for at in moments if at.allocated > limit]:
            first = failing[0]
            yield Failure(0, first.step - 1, GIB, first, None, first.allocated, len(failing) - 1)
        peak = max(moments, key=lambda moment: moment.allocated)
        reached = min(peak.allocated, limit)
        yield Usage(
            0, limit, reached, reached, peak.allocated, peak.allocated, peak,
            typical_allocated=int(median(at.allocated for at in moments)),
            typical_length=int(median(lengths)),
        )  # fmt: skip
        steps = len(lengths)
        yield Coverage(steps, steps, steps, phases=["training"], finished=self.finished)
