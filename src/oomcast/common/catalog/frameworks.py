"""The table of frameworks: how to recognise each one, how to start it, and how it takes settings.

A framework that is built on transformers' Trainer needs an entry here, and a row in `settings.py`
for each setting whose key differs from Trainer's. One that only `explain` knows has no `package`,
and its keys are in frontend/explain/own_keys.py.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Literal

from oomcast.common.catalog.settings import SETTINGS, VALUE, Keys

# How settings are written: `--key value`, the same with `--key` or `--no-key` for a boolean,
# `key: value`, or `key=value` in a call.
Style = Literal["flags", "switches", "yaml", "python"]

# The oldest releases on which a job can be forecast.
OLDEST = {"torch": (1, 13), "transformers": (4, 27)}
# Storages lose their attributes before torch 2.2, so a newer torch stands in for an older one.
OLDEST_AS_IT_IS = {"torch": (2, 2), "transformers": (4, 27)}
OLDEST_GUARDED = {"torch": (2, 2), "transformers": (4, 40)}
OLDEST_PYTHON = (3, 10)  # that can take the agent
# The oldest that transformers accepts for each kind of fused attention.
OLDEST_TORCH_FOR_SDPA = (2, 1, 1)
OLDEST_FLASH_ATTN = "2.1"
# It says that the machine that will train has vLLM. Its value may be the version.
VLLM_VARIABLE = "OOMCAST_VLLM"
FORECAST_WITH_VLLM = ("trl", "ms-swift", "unsloth")  # whose use of it the stand-in covers


@dataclass(frozen=True)
class OldKey:
    """The key that an older release of a framework had in place of today's."""

    current: str
    old: str
    before: tuple[int, int]  # the first release that takes today's key in its place
    sign: str | None = None  # the key that shows a job to be that old, if that is not `old` itself
    value: object = VALUE


@dataclass(frozen=True)
class FrameworkSpec:
    """One way of running a training job, from a plain PyTorch loop to LLaMA-Factory."""

    name: str  # as `Setup.framework` and the rows of `SettingSpec.keys` spell it
    title: str

    # How it takes settings
    base: str | None = "trainer"  # the framework whose keys it has, where it has none of its own
    style: Style = "flags"
    old_keys: tuple[OldKey, ...] = ()  # of two that apply, the later one counts
    # For a key of ours, the switches that it refuses to have on beside it.
    conflicts: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    frugal_defaults: bool = False  # it uses 16 bits and checkpointing unless it is told not to
    bare_defaults: bool = False  # it uses neither unless it is told to
    # What it does when it is started with no launcher and sees several GPUs.
    without_launcher: Literal["data-parallel", "device-map"] | None = None
    default_batch_size: int | None = None  # where a command that gives none is known to get one
    has_fused_loss: bool = False  # its fused loss does not need liger-kernel
    # For a setting that it has no key for, the line to paste in place of `SettingSpec.code`.
    code: Mapping[str, str] = field(default_factory=dict)
    arguments_class: str = "TrainingArguments"  # to which its scripts give their keys
    batch_packing_keys: tuple[str, ...] = ()  # with one on, the batch size decides what is packed

    # How it is installed and started
    distribution: str = ""  # its name for pip
    programs: tuple[str, ...] = ()  # its command, then the other names that it is started by
    # The subcommands that train, with the config keys that call for each. The first is the default.
    subcommands: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    config_flag: str | None = None  # what comes before a config file in its command

    # How it is recognised in a config file, in a log, and in a running job
    model_keys: tuple[str, ...] = ()  # a config file names the model by one of these
    typical_keys: tuple[str, ...] = ()  # several of these together mean that a config is its own
    unique_keys: tuple[str, ...] = ()  # in a log, one of these is enough
    traceback_paths: tuple[str, ...] = ()  # parts of the paths of its files, in lower case
    signs: tuple[str, ...] = ()  # words that only its commands, code or output have, in lower case
    package: str = ""  # its name for `import`
    is_library: bool = False  # others import it, so only a trainer of its own classes counts

    # What kind of job it runs
    supported: bool = True  # `plan` works with it, and so does `run` if it is `guarded`
    guarded: bool = True  # the guard can retry its steps
    trains: Literal["diffusion", "rollouts"] | None = None  # where it trains nothing else
    engine_share: float = 0.9  # of a GPU, that it gives a rollout engine unless told otherwise
    default_workers: bool = False  # its data loader starts processes unless it is told not to
    shards_weights: bool = False  # it always spreads the weights over the GPUs

    # Prefixes of its modules whose layers and losses are known to treat each row by itself.
    # The guard splits a micro-batch only if all such code is trusted, so read that code first.
    trusted_modules: tuple[str, ...] = ()

    @property
    def install(self) -> str:
        return f"pip install {self.distribution}"


_GRPO_KEYS = ("reward_funcs", "reward_model_name_or_path", "num_generations", "use_vllm")
_VERL = FrameworkSpec(
    "verl",
    "verl",
    base=None,
    frugal_defaults=True,
    traceback_paths=("/verl/",),
    signs=("verl.trainer.", "actor_rollout_ref", "(workerdict pid", "ray::workerdict"),
    supported=False,
    trains="rollouts",
    engine_share=0.5,
    default_workers=True,
    shards_weights=True,
)
_OPENRLHF = FrameworkSpec(
    "openrlhf",
    "OpenRLHF",
    base=None,
    traceback_paths=("/openrlhf/",),
    signs=("openrlhf.cli.", "(actormodelrayactor pid", "(policymodelactor pid", "(llmrayactor pid"),
    supported=False,
)

# Recognition takes the first that matches, so a framework comes before those that it is built on.
_TABLE = (
    FrameworkSpec("plain", "PyTorch", base=None, bare_defaults=True),
    FrameworkSpec(
        "trainer",
        "Trainer",
        base=None,
        style="python",
        bare_defaults=True,
        without_launcher="data-parallel",
    ),
    FrameworkSpec("recipe", "oomcast plan --model", base=None, style="switches"),
    replace(
        _VERL,
        name="verl-megatron",
        traceback_paths=("/verl/workers/megatron", "/verl/workers/actor/megatron"),
        signs=("ppo_megatron_trainer", "actor_rollout_ref.actor.megatron."),
    ),
    _VERL,
    replace(
        _OPENRLHF,
        name="openrlhf-dotted",  # from 0.10.2, whose flags are grouped with dots
        traceback_paths=(),
        signs=("--ds.zero_stage", "--actor.model_name_or_path", "--vllm.num_engines"),
    ),
    _OPENRLHF,
    FrameworkSpec(
        "megatron-swift",
        "Megatron-SWIFT",
        base=None,
        traceback_paths=("/swift/megatron/", "/swift/cli/_megatron"),
        signs=("megatron sft", "megatron pt", "megatron rlhf", "megatron export"),
        supported=False,
    ),
    FrameworkSpec(
        "megatron",
        "Megatron-LM",
        base=None,
        traceback_paths=("/megatron/",),
        signs=("pretrain_gpt.py", "--tensor-model-parallel-size"),
        supported=False,
    ),
    FrameworkSpec(
        "llama-factory",
        "LLaMA-Factory",
        style="yaml",
        frugal_defaults=True,
        distribution="llamafactory",
        programs=("llamafactory-cli", "lmf", "llamafactory"),
        subcommands={"train": ()},
        model_keys=("model_name_or_path",),
        typical_keys=(
            "stage",
            "finetuning_type",
            "cutoff_len",
            "lora_target",
            "plot_loss",
            "model_class",
            "flash_attn",
        ),
        unique_keys=("finetuning_type",),
        traceback_paths=("llamafactory", "llmtuner", "llama-factory"),
        signs=("llamafactory-cli ", "llamafactory version", "llamafactory.", "llmtuner."),
        package="llamafactory",
        trusted_modules=("llamafactory.",),
    ),
    FrameworkSpec(
        "axolotl",
        "axolotl",
        style="yaml",
        conflicts={  # axolotl/utils/schemas/: validation.py and config.py
            "chunked_cross_entropy": (
                "cut_cross_entropy",
                "liger_cross_entropy",
                "liger_fused_linear_cross_entropy",
            ),
            "attn_implementation": tuple(
                f"{kernel}_attention"
                for kernel in ("eager", "sdp", "flash", "flex", "sage", "xformers")
            ),
        },
        has_fused_loss=True,
        batch_packing_keys=("sample_packing",),
        distribution="axolotl",
        programs=("axolotl",),
        subcommands={"train": ()},
        model_keys=("base_model",),
        typical_keys=(
            "base_model",
            "micro_batch_size",
            "sequence_len",
            "val_set_size",
            "sample_packing",
        ),
        traceback_paths=("axolotl",),
        signs=("[axolotl.", "axolotl.cli."),
        package="axolotl",
    ),
    FrameworkSpec(
        "ms-swift",
        "ms-swift",
        old_keys=(
            OldKey("tuner_type", "train_type", (4, 0)),
            OldKey("tuner_type", "sft_type", (3, 0)),
            OldKey("attn_impl", "use_flash_attn", (3, 0), sign="sft_type", value=True),
            OldKey("use_liger_kernel", "use_liger", (3, 0), sign="sft_type"),
        ),
        frugal_defaults=True,
        without_launcher="device-map",
        default_batch_size=1,
        distribution="ms-swift",
        programs=("swift",),
        subcommands={"sft": (), "rlhf": ("rlhf_type",), "pt": ()},
        model_keys=("model", "model_id_or_path"),
        typical_keys=(
            "model",
            "tuner_type",
            "train_type",
            "sft_type",
            "rlhf_type",
            "attn_impl",
            "split_dataset_ratio",
        ),
        traceback_paths=("/swift/",),
        signs=("[info:swift]", "[warning:swift]", "swift rollout", "/swift/cli/"),
        package="swift",
        trusted_modules=("swift.",),
    ),
    FrameworkSpec(
        "unsloth",
        "Unsloth",
        style="python",
        frugal_defaults=True,
        code={
            "max_length": "from_pretrained(..., max_seq_length={value})",
            "dtype": "from_pretrained(..., dtype=torch.{value})",
            "quantization": "from_pretrained(..., load_in_{value}=True)",
            "lora": "from_pretrained(..., full_finetuning=False); get_peft_model(..., r={value})",
            "checkpointing": 'get_peft_model(..., use_gradient_checkpointing="unsloth")',
            "engine_share": "from_pretrained(..., gpu_memory_utilization={value})",
            "engine_sleep": 'os.environ["UNSLOTH_VLLM_STANDBY"] = "1"  # before importing unsloth',
        },
        arguments_class="SFTConfig",
        distribution="unsloth",
        package="unsloth",
        traceback_paths=("/unsloth/", "/unsloth_zoo/", "unsloth_compiled_cache"),
        signs=(
            "==((====))==",
            "unsloth: will ",
            "unsloth: fast ",
            "unsloth: merging",
            "from unsloth import",
            "fastlanguagemodel.",
            ".save_pretrained_gguf(",
            ".save_pretrained_merged(",
            "use_unsloth: true",
        ),
        engine_share=0.5,
        guarded=False,  # Its kernels overwrite their inputs, and its checkpointing keeps state.
    ),
    FrameworkSpec(
        "trl",
        "TRL",
        without_launcher="data-parallel",
        old_keys=(OldKey("dtype", "torch_dtype", (0, 23)),),
        distribution="trl",
        programs=("trl",),
        subcommands={"sft": (), "grpo": _GRPO_KEYS, "dpo": ("beta", "max_prompt_length")},
        config_flag="--config",
        model_keys=("model_name_or_path",),
        typical_keys=(
            "dataset_name",
            "dataset_mixture",
            "dataset_mixer",
            "use_peft",
            "dataset_text_field",
        ),
        traceback_paths=("/trl/",),
        signs=("from trl import",),
        package="trl",
        trusted_modules=("trl.",),
        is_library=True,
        engine_share=0.3,
    ),
    FrameworkSpec(
        "lightning",
        "Lightning",
        base=None,
        style="python",
        bare_defaults=True,
        arguments_class="Trainer",
        distribution="lightning",
        package="lightning",
        is_library=True,
    ),
    FrameworkSpec(
        "kohya",
        "kohya's sd-scripts",
        base=None,
        signs=("sd-scripts", "kohya_ss", "train_network.py", "flux_train.py", "sdxl_train.py"),
        supported=False,
        trains="diffusion",
        default_workers=True,
    ),
    FrameworkSpec(
        "diffusers",
        "diffusers",
        base=None,
        bare_defaults=True,
        traceback_paths=("/diffusers/",),
        signs=("train_dreambooth", "train_text_to_image", "train_controlnet"),
        trains="diffusion",
    ),
    FrameworkSpec("mlx-lm", "MLX LM", base=None, signs=("mlx_lm",), supported=False),
    FrameworkSpec(
        "sglang",
        "SGLang",
        base=None,
        traceback_paths=("/sglang/",),
        signs=("--mem-fraction-static", "sglang.launch_server"),
        supported=False,
    ),
)
FRAMEWORKS = {framework.name: framework for framework in _TABLE}

# The frameworks that are packages of their own, and have an adapter in agent/hooks.
PACKAGED_FRAMEWORKS = tuple(framework for framework in _TABLE if framework.package)
TRUSTED_MODULES = tuple(prefix for framework in _TABLE for prefix in framework.trusted_modules)
UNGUARDED_PACKAGES = frozenset(framework.package for framework in _TABLE if not framework.guarded)

UNSLOTH_LOADERS = ("FastLanguageModel", "FastModel")  # Older releases have only the first.
# The functions of unsloth/save.py that merge adapters into the base model and write it out.
UNSLOTH_EXPORTS = (
    "unsloth_save_pretrained_merged",
    "unsloth_generic_save_pretrained_merged",
    "unsloth_push_to_hub_merged",
    "unsloth_generic_push_to_hub_merged",
    "unsloth_save_pretrained_gguf",
    "unsloth_push_to_hub_gguf",
)


def own_keys(framework: str, setting: str, value: object) -> Keys | None:
    """Return the keys that give a setting this value in a framework, or None if it has none."""
    if setting not in SETTINGS or framework not in FRAMEWORKS:
        return None
    rows = SETTINGS[setting].rows()
    if not any(framework == (where if isinstance(where, str) else where[0]) for where in rows):
        base = FRAMEWORKS[framework].base
        return own_keys(base, setting, value) if base else None
    keys = rows.get((framework, value), rows.get(framework))
    if keys is None:
        return None
    return {key: value if fixed is VALUE else fixed for key, fixed in keys.items()}
