"""What a log says of the job: settings in any spelling, versions, the framework and the cards."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from oomcast.catalog.frameworks import FRAMEWORKS
from oomcast.logs.command import Command, find_command
from oomcast.logs.frames import Frame
from oomcast.logs.lines import Line

# Each setting's keys in the frameworks and in common scripts, the most exact first.
KEYS = {
    "batch_size": "per_device_train_batch_size micro_batch_size train_micro_batch_size_per_gpu per_gpu_train_batch_size batch_size_training batch_size",
    "eval_batch_size": "per_device_eval_batch_size eval_batch_size",
    "accumulation": "gradient_accumulation_steps",
    "max_length": "cutoff_len sequence_len model_max_length max_seq_length max_seq_len max_length block_size seq_length",
    "input_length": "max_input_length max_source_length",
    "output_length": "max_output_length max_target_length",
    "model": "model_name_or_path model_id_or_path base_model pretrained_model_name_or_path _name_or_path model_name model_path model_id model model_type",
    "method": "finetuning_type tuner_type train_type sft_type peft_type adapter",
    "lora": "lora_rank lora_r lora_enable use_lora use_peft lora_alpha",
    "bits": "quantization_bit quant_bits bits",
    "4bit": "load_in_4bit q_lora",
    "8bit": "load_in_8bit",
    "bf16": "bf16 pure_bf16",
    "fp16": "fp16",
    "dtype": "torch_dtype dtype mixed_precision precision",
    "checkpointing": "gradient_checkpointing use_gradient_checkpointing",
    "no_checkpointing": "disable_gradient_checkpointing",
    "fused_loss": "use_liger_kernel enable_liger_kernel use_liger",
    "attention": "attn_implementation attn_impl flash_attn",
    "optimizer": "optim optimizer",
    "deepspeed": "deepspeed",
    "zero_stage": "zero_stage",
    "offload": "offload_optimizer offload_optimizer_device offload",
    "fsdp": "fsdp fsdp_config enable_fsdp",
    "device_map": "device_map",
    "objective": "rlhf_type stage rl",
    "eval_steps": "eval_steps",
    "save_steps": "save_steps",
    "processes": "nproc_per_node num_gpus num_processes world_size",
    "visible": "cuda_visible_devices hip_visible_devices ascend_rt_visible_devices",
    "allocator": "pytorch_cuda_alloc_conf pytorch_hip_alloc_conf pytorch_alloc_conf pytorch_npu_alloc_conf",
    "parameters": "all_params",
    "trainable": "trainable_params",
    "vocabulary": "vocab_size padded_vocab_size",
    "hidden": "hidden_size",
    "heads": "num_attention_heads",
    "intermediate": "intermediate_size ffn_hidden_size",
    "usual": "learning_rate output_dir num_train_epochs logging_steps",
}  # fmt: skip
_PHRASES = {
    "Instantaneous batch size per device": "per_device_train_batch_size",
    "Gradient Accumulation steps": "gradient_accumulation_steps",
    "Number of trainable parameters": "trainable_params",
    "trainable params": "trainable_params",
    "all params": "all_params",
}
_PACKAGES = (
    ("llama-factory", ("llamafactory", "llmtuner", "llama-factory")),
    ("ms-swift", ("/swift/",)),
    ("axolotl", ("axolotl",)),
    ("trl", ("/trl/",)),
)
_WANTED = {key for keys in KEYS.values() for key in keys.split()}.union(
    *(framework.marks for framework in FRAMEWORKS.values())
)
_VALUE = r"""((?:[^\s'",(){}\[\]\\]|,(?=\w)(?!\w+=)|\\(?=\w)){1,300})"""
_FLAG = re.compile(rf"""--([A-Za-z][\w-]{{1,50}})(?:(?:=| +|['"], *)['"]?(?!-){_VALUE})?""")
_PAIR = re.compile(
    rf"""(?<![\w./-])([A-Za-z_]\w{{1,50}})['"]? ?(?:[:=]|\.{{3,80}}) *(?:['"]?{_VALUE}(\(?)|$|\{{)"""
)
_VERSION = re.compile(
    r"(?<![\w.-])(?:py)?(torch|transformers)`?(?: version[^:\n]{0,10})?[ :=]{1,60}(\d{1,3}(?:\.\d{1,3}){1,2})"
)
_SIBLING = re.compile(r"(?:Killing subprocess|Sending process|\(pid:) (\d+)")
_OFF = ("false", "0", "none", "null", "no", "off")


@dataclass
class Setting:
    key: str
    value: str
    line: Line
    flag: bool

    def quote_words(self) -> str:
        return f"--{self.key} {self.value}" if self.flag else f"{self.key}: {self.value}"


@dataclass
class Job:
    settings: dict[str, Setting] = field(default_factory=dict)  # by key
    versions: dict[str, tuple[int, ...]] = field(default_factory=dict)
    command: Command | None = None
    framework: str = "plain"
    ranks: int = 0  # processes, where a launcher shows them

    def get(self, name: str) -> Setting | None:
        return next(self.all(name), None)

    def all(self, name: str) -> Iterator[Setting]:
        return (self.settings[key] for key in KEYS[name].split() if key in self.settings)

    def word(self, name: str) -> str:
        setting = self.get(name)
        return setting.value.lower() if setting else ""

    def on(self, name: str) -> bool:
        return any(setting.value.lower() not in _OFF for setting in self.all(name))

    def number(self, name: str) -> int | None:
        values = (setting.value.replace(",", "") for setting in self.all(name))
        return next((int(v) for v in values if v.isdecimal() and len(v) < 15 and int(v)), None)

    @property
    def max_length(self) -> int | None:
        parts = (self.number("input_length") or 0) + (self.number("output_length") or 0)
        return self.number("max_length") or parts or None

    @property
    def visible(self) -> int:
        return len(self.word("visible").split(",")) if self.get("visible") else 0

    @property
    def adapters(self) -> bool:
        return (
            self.on("method")
            and self.word("method") != "full"
            or (not self.get("method") and self.on("lora"))
        )

    @property
    def zero_stage(self) -> int | None:
        named = re.search(r"(?:zero|stage|z)[_-]?([123])", self.word("deepspeed"))
        stage = self.number("zero_stage") or self.number("objective")  # DeepSpeed's own "stage"
        return int(named[1]) if named else stage

    @property
    def spelled_out(self) -> bool:
        """The whole of the settings seems to be there, so that a key's absence means something."""
        return bool(self.get("batch_size")) and len(list(self.all("usual"))) >= 2


def read_settings(lines: Sequence[Line]) -> list[Setting]:
    found = []
    for line in lines:
        words = line.text
        if words.startswith("#") or " out of memory" in words and "If reserved" in words:
            words = words.partition("If reserved")[0].partition("#")[0]
        if "try setting" in words or "expandable_segments:True to avoid" in words:
            continue  # PyTorch's own hint, not a setting
        for phrase, key in _PHRASES.items():
            words = words.replace(phrase, key)
        pairs = [(key, value or "true", True) for key, value in _FLAG.findall(words)]
        pairs += [
            (k, value or "true", False) for k, value, call in _PAIR.findall(words) if not call
        ]
        for key, value, flag in pairs:
            name = key.lower().replace("-", "_")
            if name in _WANTED and not value.startswith(("self.", "args.", "$", "training_args.")):
                found.append(Setting(name, value.rstrip(";`"), line, flag))
    return found


def job_of(
    lines: Sequence[Line], settings: Sequence[Setting], at: Line, frames: Sequence[Frame]
) -> Job:
    """Of one poster's settings, the last before the failure counts, or else the first after it."""
    job = Job(command=find_command(lines, at))
    for setting in settings:
        ours = setting.line.speaker in ("", at.speaker)
        if ours and (setting.line.index <= at.index or setting.key not in job.settings):
            job.settings[setting.key] = setting
    for line in lines:
        for package, version in _VERSION.findall(line.text[:300].lower()):
            job.versions.setdefault(package, tuple(map(int, version.split("."))))
    job.framework = framework_of(job, frames)
    job.ranks = job.number("processes") or _count_ranks(lines, at)
    return job


def framework_of(job: Job, frames: Sequence[Frame]) -> str:
    paths = " ".join(frame.path for frame in frames).lower()
    program = job.command.words[0] if job.command else ""
    for name, packages in _PACKAGES:
        if program in FRAMEWORKS[name].programs or any(part in paths for part in packages):
            return name
    for name, framework in FRAMEWORKS.items():
        if len(framework.marks & job.settings.keys() - {"model", "stage"}) >= 2:
            return name
    if "finetuning_type" in job.settings:
        return "llama-factory"
    trainer = "per_device_train_batch_size" in job.settings or "transformers/trainer" in paths
    return (
        "trainer"
        if trainer or any(f.function == "_inner_training_loop" for f in frames)
        else "plain"
    )


def _count_ranks(lines: Sequence[Line], at: Line) -> int:
    """From `[rankN]` prefixes, and from the processes that the launcher ends after the failure."""
    highest = max((line.rank + 1 for line in lines if line.rank is not None), default=0)
    ended: set[str] = set()
    for line in lines:
        if line.index > at.index:
            if ended and "out of memory" in line.text:
                break
            ended.update(_SIBLING.findall(line.text))
    return max(highest, len(ended))
